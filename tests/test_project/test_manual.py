"""The README and the pages under docs/: samples run as they are printed, and links lead on."""

import contextlib
import os
import re
import shlex
from types import SimpleNamespace

import pytest
import torch
from support.commands import ROOT, forked, run
from support.ranks import launch

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


def commands():
    """From shell blocks, and from the text."""
    for page, path in PAGES.items():
        for block in blocks(page, "sh"):
            yield from (shlex.split(line, comments=True) for line in block.splitlines())
        yield from map(shlex.split, re.findall(r"`(make [^`]+)`", path.read_text()))


def megatron_users_names():
    """What the samples take a user of Megatron to have."""
    from common.megatron_gpt import _forward, stock_spec
    from support import gpt

    trainer = gpt.make_trainer(gpt.ours, gpt.start(ep=2))
    trainer.model.zero_grad_buffer()
    arguments = {"forward_step_func": _forward, "data_iterator": iter(gpt.batches(0) * 4)}
    return {
        "config": trainer.gpt.config,
        "recipe": SimpleNamespace(model=SimpleNamespace(transformer_layer_spec=stock_spec)),
        "model": trainer.model,
        "optimizer": trainer.optimizer,
        "arguments": arguments | {"seq_length": gpt.CONTEXT, "micro_batch_size": 4},
    }


def run_sample(page, code, folder):
    os.chdir(folder)
    names = megatron_users_names() if page == "megatron.md" else {}
    with contextlib.redirect_stdout(None):
        exec(compile(code, page, "exec"), names)
    for name, value in list(names.items()):
        if name.startswith("test_"):
            value()


@pytest.mark.parametrize(
    ("page", "index"), [(page, i) for page in PAGES for i in range(len(blocks(page, "python")))]
)
def test_each_python_sample_runs(page, index, tmp_path):
    code = blocks(page, "python")[index]
    if GRANITE in code:  # transformers prefers a folder of that name to a download
        from support.tiny_models import tiny_model

        tiny_model("GraniteMoe").to(torch.bfloat16).save_pretrained(tmp_path / GRANITE)
    ranks = 2 if re.search("comm.init|DistributedConfig|megatron", code) else 1
    outcomes = launch(run_sample, ranks, {"page": page, "code": code, "folder": tmp_path})
    assert all(status == 0 for status, _ in outcomes), "\n".join(text for _, text in outcomes)


def test_the_packages_own_commands_run():
    own = [words for words in commands() if words[:3] == ["python", "-m", "moe_layer"]]
    assert own
    for words in own:
        assert run(*forked(), *words[1:]).stdout


def test_every_make_target_and_every_file_in_a_command_exists():
    rules = run("make", "--dry-run", "--print-data-base", "help").stdout
    targets = set(re.findall(r"^([\w-]+):", rules, re.M))
    assert {words[1] for words in commands() if words[:1] == ["make"]} <= targets
    for path in PAGES.values():
        for name in re.findall(r"\b(?:examples|benchmarks|tests)/[\w/]+\.\w+", path.read_text()):
            assert (ROOT / name).exists(), f"{path.name} names {name}"


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, _, anchor in re.findall(r"\]\(([^)#:]*)(#([^)]+))?\)", PAGES[page].read_text()):
        path = PAGES[page].parent / (target or page)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], target


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text()
    assert [page for page in PAGES if f"(docs/{page})" not in readme] == ["README.md"]
