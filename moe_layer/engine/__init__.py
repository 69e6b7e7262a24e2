"""A call's options, plan and arithmetic. Nothing here knows of autograd."""
