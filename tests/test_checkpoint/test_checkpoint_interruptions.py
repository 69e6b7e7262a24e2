"""Checkpoints beside other saves, signals, kills and power cuts."""

import errno
import fcntl
import itertools
import os
import shutil
import signal
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.ranks import gather, on_ranks
from torch import nn

from moe_layer import checkpoint
from moe_layer.checkpoint import CheckpointError, files, reading

FILE_OPERATIONS = [
    *((os, name) for name in ("fsync", "replace")),
    *((Path, name) for name in ("open", "mkdir", "iterdir", "unlink", "rmdir")),
    (fcntl, "flock"),
]
COLLECTIVES = [
    (dist, name)
    for name in (
        "all_gather_object",
        "gather_object",
        "broadcast_object_list",
        "scatter_object_list",
    )
]


def numbered(number):
    model = nn.Linear(2, 2, bias=False)
    nn.init.constant_(model.weight, number)
    return model


def save(path, number):
    checkpoint.save(path, numbered(number), extra=number)


def load(path):
    number = checkpoint.load(path, model := numbered(-1))
    assert model.weight.eq(number).all()
    return number


@contextmanager
def before_each(operations, action):
    def preceded(real):
        def call(*arguments, **options):
            action()
            return real(*arguments, **options)

        return call

    with ExitStack() as stack:
        for owner, name in operations:
            stack.enter_context(mock.patch.object(owner, name, preceded(getattr(owner, name))))
        yield


@contextmanager
def at(moment, action, operations=FILE_OPERATIONS):
    """Runs `action` before the operation of this number. Yields a list that then has its result."""
    numbers, results = itertools.count(), []
    with before_each(operations, lambda: next(numbers) == moment and results.append(action())):
        yield results


@contextmanager
def handling(handler):
    before = signal.signal(signal.SIGUSR1, handler := mock.Mock(side_effect=handler))
    try:
        yield lambda: signal.raise_signal(signal.SIGUSR1)
        assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.fixture(params=["locks", "no locks", "locks of one host"])
def locks(request, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if request.param != "locks":
        monkeypatch.setattr(fcntl, "flock", refuse if request.param == "no locks" else lambda *_: 0)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # for speed
    return request.param == "locks"


def try_to_save(path, number):
    try:
        save(path, number)
    except CheckpointError as error:
        if "let one job save at a time" not in str(error):
            raise
        return False
    return True


@pytest.mark.parametrize("first", [False, True])
def test_a_save_at_any_moment_of_another_leaves_a_checkpoint(first, locks, tmp_path):
    outcomes = set()
    for moment in itertools.count():
        path = tmp_path / str(moment)
        if not first:
            save(path, 0)
        with at(moment, lambda path=path: (save(path, 2), load(path))) as inner:
            returned = try_to_save(path, 1)
        if not inner:
            break
        assert inner == [(None, 2)]
        outcomes.add((returned, load(path)))
        assert len(list(path.iterdir())) == 2
    assert outcomes == {(True, 1), (True, 2)} | (set() if locks else {(False, 2)})


def test_two_saves_that_take_turns_leave_the_checkpoint_of_one_that_returned(locks, tmp_path):
    """The second starts at each operation of the first, and then they alternate."""
    for lead in range(0, 50):
        save(path := tmp_path / str(lead), 0)
        turn, own = threading.Condition(), threading.local()
        steps = {1: -lead, 2: 0}

        def advance(by=1, steps=steps, turn=turn, own=own):
            with turn:
                steps[own.number] += by
                turn.notify_all()
                turn.wait_for(lambda: by > 1 or min(steps, key=steps.get) == own.number)

        def run(number, path=path, own=own, advance=advance):
            own.number = number
            try:
                return try_to_save(path, number)
            finally:
                advance(10**6)

        with before_each(FILE_OPERATIONS, advance), ThreadPoolExecutor(2) as pool:
            returned = dict(zip((1, 2), pool.map(run, (1, 2)), strict=True))
        assert returned.get(load(path))
        assert all(returned.values()) or not locks


@on_ranks(1)
def test_killed_first_saves_do_not_pile_up(tmp_path):
    save(tmp_path / "warm", 0)
    for _ in range(3):
        if not (child := os.fork()):
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            save(tmp_path / "new", 1)
        os.waitpid(child, 0)
        assert len(list((tmp_path / "new").iterdir())) == 1
    save(tmp_path / "new", 2)
    assert load(tmp_path / "new") == 2


def test_a_checkpoint_that_lost_its_manifest_outlives_a_failed_save(tmp_path):
    save(tmp_path, 0)
    text = (manifest := tmp_path / files.MANIFEST).read_text()
    manifest.unlink()
    with (
        mock.patch.object(os, "replace", side_effect=OSError("full")),
        pytest.raises(CheckpointError, match="full"),
    ):
        save(tmp_path, 1)
    manifest.write_text(text)
    assert load(tmp_path) == 0
    assert len(list(tmp_path.iterdir())) == 2


def test_all_is_on_disk_before_the_old_checkpoint_goes(tmp_path):
    def state(file):
        found = os.stat(file)
        return found.st_ino, found.st_size if stat.S_ISREG(found.st_mode) else None

    path, events = tmp_path / "a" / "b", []
    for parents in ([tmp_path, path.parent], []):
        events.clear()
        with (
            mock.patch.object(os, "fsync", lambda descriptor: events.append(state(descriptor))),
            before_each([(os, "replace")], lambda: events.append("commit")),
            before_each([(Path, "unlink")], lambda: events.append("remove")),
        ):
            save(path, 0)
        commit = events.index("commit")
        assert len(list(path.rglob("*"))) == 6
        assert set(events[:commit]) >= set(map(state, [*parents, path, *path.rglob("*")]))
        assert events[commit + 1] == state(path)
    assert events.index("remove") > commit + 1


@pytest.mark.parametrize(("code", "kept"), [(errno.EIO, 0), (errno.EINVAL, 1)])
def test_a_folder_that_fails_to_flush_fails_the_save_unless_none_can(code, kept, tmp_path):
    def fsync(descriptor):
        if stat.S_ISDIR(os.stat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    save(tmp_path, 0)
    with mock.patch.object(os, "fsync", fsync), ExitStack() as stack:
        if not kept:
            stack.enter_context(pytest.raises(CheckpointError, match="Input/output"))
        save(tmp_path, 1)
    assert load(tmp_path) == kept


@pytest.mark.parametrize("error", [KeyboardInterrupt(), SystemExit(3), TimeoutError()], ids=repr)
def test_what_a_handler_raises_comes_out_as_itself(error, tmp_path):
    save(tmp_path, 0)
    for call in (lambda: save(tmp_path, 1), lambda: load(tmp_path)):
        with handling(error) as send, at(4, send), pytest.raises(type(error)) as raised:
            call()
        assert raised.value is error
        assert load(tmp_path) == 0
        assert len(list(tmp_path.iterdir())) == 2


@on_ranks(2)
def test_a_signal_early_or_late_leaves_no_rank_waiting(tmp_path):
    def outcome(call, *arguments):
        try:
            call(*arguments)
        except (CheckpointError, KeyboardInterrupt) as error:
            return f"{type(error).__name__}{str(error).removeprefix('cannot').partition(':')[2]}"
        return "returned"

    def of_all_ranks(value):
        dist.all_gather_object(values := [None, None], value)
        return values

    os.fsync, rank = lambda _: None, dist.get_rank()
    for target, saving in itertools.product((0, 1), (True, False)):
        others = set()
        for moment in itertools.count(0, 2):
            save(tmp_path, 0)
            model, operations = numbered(1), FILE_OPERATIONS + COLLECTIVES
            with (
                handling(KeyboardInterrupt) as send,
                at(moment if rank == target else -1, send, operations) as sent,
            ):
                own = outcome(
                    *(save, tmp_path, 1) if saving else (checkpoint.load, tmp_path, model)
                )
            outcomes = of_all_ranks(own)
            if not any(of_all_ranks(bool(sent))):
                break
            assert outcomes[target] == "KeyboardInterrupt"
            others.add(other := outcomes[1 - target])
            done = load(tmp_path) == 1 if saving else bool(model.weight.eq(0).all())
            assert done == (other == "returned")
        stopped = f"CheckpointError interrupted by KeyboardInterrupt() (on rank {target})"
        assert others == {"returned", stopped}

    with ExitStack() as stack:  # raised by code, and not by a handler
        if rank:
            stack.enter_context(mock.patch.object(os, "fsync", side_effect=SystemExit(3)))
        with pytest.raises([CheckpointError, SystemExit][rank], match=r"^3$|SystemExit.3"):
            checkpoint.save(tmp_path, nn.BatchNorm1d(2))  # enough tensors for both to write
    assert load(tmp_path) == 0


def test_a_handler_may_save_inside_a_save(locks, tmp_path):
    def save_and_exit(*_):
        save(tmp_path, 2)
        sys.exit()

    for moment in itertools.count(0, 3):
        save(tmp_path, 0)
        with handling(save_and_exit) as send, at(moment, send) as sent, suppress(SystemExit):
            save(tmp_path, 1)
        if not sent:
            break
        assert load(tmp_path) == 2
    assert moment > 20


@on_ranks(2)
def test_a_save_inside_another_on_the_same_ranks_is_refused(tmp_path):
    save(tmp_path, 0)
    with (
        handling(lambda *_: save(tmp_path, 2)) as send,
        at(3 * dist.get_rank(), send, COLLECTIVES),
        pytest.raises(CheckpointError, match="Let a signal handler only set a flag"),
    ):
        save(tmp_path, 1)
    assert load(tmp_path) == 0


@pytest.mark.parametrize("kept_open", [0, 64])
@pytest.mark.parametrize("read", [load, checkpoint.read_extra])
def test_reading_beside_a_save_gives_the_old_or_the_new(read, kept_open, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_KEPT_OPEN", kept_open)
    for moment in itertools.count():
        save(tmp_path, 0)
        with at(moment, lambda: save(tmp_path, 1)) as saved:
            assert read(tmp_path) == len(saved)
        if not saved:
            break
    assert moment > 1


def test_a_load_outlasts_saves_once_its_files_are_open(tmp_path, monkeypatch):
    save(tmp_path, 0)
    with before_each([(reading.Reader, "fill")], lambda: save(tmp_path, 1)):
        assert load(tmp_path) == 0
        monkeypatch.setattr(reading, "_KEPT_OPEN", 0)
        with pytest.raises(CheckpointError, match="save less often"):
            load(tmp_path)


@on_ranks(2)
def test_all_ranks_read_again_if_a_save_overtakes_one(tmp_path):
    alone, rank = dist.new_subgroups(1)[0], dist.get_rank()

    def replace():
        checkpoint.save(tmp_path, numbered(1), extra=1, process_group=alone)

    for moment in range(4):
        save(tmp_path, 0)
        with at(moment if rank else -1, replace):
            numbers = gather(torch.tensor(load(tmp_path)))
        assert numbers[0] == numbers[1]
        assert numbers[0] == 1 or not moment

    if rank:
        shutil.copytree(tmp_path, tmp_path := tmp_path / "copy")
        checkpoint.save(tmp_path, numbered(2), process_group=alone)
    for call in (load, lambda path: save(path, 3)):
        with pytest.raises(CheckpointError, match="see the same folder"):
            call(tmp_path)
