"""Reading a compiled Triton kernel: its resources, and the instructions of its main loop."""

import re
import subprocess
import tempfile

import triton

_MATRIX = re.compile(r"\b(?:[HIQ]G?MMA|UTC[HIQ]MMA|v_mfma)")


def _dump(compiled, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, option, file.name
        return subprocess.run(command, capture_output=True, check=True, text=True).stdout


def resources(compiled):
    """Registers per thread, and bytes of them spilt."""
    if "amdgcn" in compiled.asm:
        text, fields = compiled.asm["amdgcn"], (r"\.vgpr_count:\s+", r"; ScratchSize: ")
    else:
        text, fields = _dump(compiled, "-res-usage"), ("REG:", "STACK:", "LOCAL:")
    registers, *spilt = (int(re.search(rf"{field}(\d+)", text)[1]) for field in fields)
    return registers, sum(spilt)


def _control_flow(compiled):
    """The instructions, and for each the indices of those that may come next."""
    if "amdgcn" in compiled.asm:
        texts, labels = [], {}
        for line in compiled.asm["amdgcn"].splitlines():
            if label := re.match(r"(\.LBB\w+):", line):
                labels[label[1]] = len(texts)
            elif re.match(r"\t[a-z]", line):
                texts.append(line.strip())
        branch, always_leaves = r"s_c?branch\w* (\.LBB\w+)", r"s_branch|s_endpgm"
    else:
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?) *;", _dump(compiled, "-sass"))
        texts = [text for _, text in lines]
        labels = {hex(int(address, 16)): index for index, (address, _) in enumerate(lines)}
        branch, always_leaves = r"\bBRA\b.*(0x[0-9a-f]+)", r"BRA(\.U)? 0x|EXIT|RET"
    following = []
    for index, text in enumerate(texts):
        goes_on = index + 1 < len(texts) and not re.match(always_leaves, text)
        following.append([index + 1] * goes_on + [labels[to] for to in re.findall(branch, text)])
    return texts, following


def _shortest_cycle(start, following):
    before, queue = {}, [start]
    for index in queue:
        for successor in following[index]:
            if successor not in before:
                before[successor] = index
                queue.append(successor)
        if start in before:
            cycle = [before[start]]
            while cycle[-1] != start:
                cycle.append(before[cycle[-1]])
            return cycle[::-1]
    return []


def main_loop(compiled):
    """The shortest way from a matrix instruction back to itself. That is a usual turn of the main
    loop, which goes past the epilogue inside a flattened one."""
    texts, following = _control_flow(compiled)
    cycles = []
    for index, text in enumerate(texts):
        if _MATRIX.search(text) and not any(index in cycle for cycle in cycles):
            cycles.append(_shortest_cycle(index, following))
    return [texts[index] for index in min(filter(None, cycles), key=len, default=[])]


def loop_facts(compiled):
    """`in flight` is the number of groups of wgmma that a turn leaves running, on Hopper."""
    turn = main_loop(compiled)
    waits = re.findall(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)", "\n".join(turn))
    return {
        "loop": len(turn),
        "loop's matrix": len([*filter(_MATRIX.search, turn)]),
        "in flight": min(map(int, waits), default=None),
    }
