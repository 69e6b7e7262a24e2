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
        return subprocess.check_output(command, text=True)


def resources(compiled):
    """Registers per thread, and bytes of them spilt."""
    if "amdgcn" in compiled.asm:
        text, fields = compiled.asm["amdgcn"], (r"\.vgpr_count:\s+", r"; ScratchSize: ")
    else:
        text, fields = _dump(compiled, "-res-usage"), ("REG:", "STACK:", "LOCAL:")
    registers, *spilt = (int(re.search(rf"{field}(\d+)", text)[1]) for field in fields)
    return registers, sum(spilt)


def _instructions(compiled):
    """Their texts, and for each branch the index of its target."""
    if "amdgcn" in compiled.asm:
        texts, labels = [], {}
        for line in compiled.asm["amdgcn"].splitlines():
            if label := re.match(r"(\.LBB\w+):", line):
                labels[label[1]] = len(texts)
            elif re.match(r"\t[a-z]", line):
                texts.append(line.strip())
        branch = r"s_c?branch\w* (\.LBB\w+)"
    else:
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", _dump(compiled, "-sass"))
        texts = [text for _, text in lines]
        labels = {hex(int(address, 16)): index for index, (address, _) in enumerate(lines)}
        branch = r"\bBRA\b.*(0x[0-9a-f]+)"
    found = ((index, re.search(branch, text)) for index, text in enumerate(texts))
    return texts, {index: labels[match[1]] for index, match in found if match}


def main_loop(compiled):
    """The instructions of a usual turn of the shortest loop that multiplies matrices. Branches that
    skip no matrix instruction are taken, as past the epilogue inside a flattened loop."""
    texts, targets = _instructions(compiled)

    def multiplies(first, last):
        return any(map(_MATRIX.search, texts[first:last]))

    loops = [(end - to, to, end) for end, to in targets.items() if multiplies(to, end)]
    if not loops:
        return []
    (_, index, end), turn = min(loops), []
    while index <= end:
        turn.append(texts[index])
        target = targets.get(index, index)
        index = target if index < target <= end and not multiplies(index, target) else index + 1
    return turn


def loop_facts(compiled):
    """`in flight` is the number of groups of wgmma that a turn leaves running, on Hopper."""
    turn = main_loop(compiled)
    waits = re.findall(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)", "\n".join(turn))
    return {
        "loop": len(turn),
        "loop's matrix": len([*filter(_MATRIX.search, turn)]),
        "in flight": min(map(int, waits), default=None),
    }
