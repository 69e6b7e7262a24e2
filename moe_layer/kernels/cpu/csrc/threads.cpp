#include <exception>

#include "api.h"

namespace moe {

void run_on_threads(int threads, void (*body)(void*), void* context) {
  if (threads <= 1) return body(context);
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
  try {
    body(context);
  } catch (...) {
#pragma omp critical(moe_failure)
    if (!failure) failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace moe
