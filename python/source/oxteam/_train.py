"""Training, and forward-only runs."""

import json
from collections.abc import Callable
from typing import Any

from oxteam import _native
from oxteam._arguments import Config, Data, Names, to_config, to_data
from oxteam._progress import make_bar


def train(
    config: Config,
    data: Data | None = None,
    *,
    eval_data: Data | None = None,
    on_epoch: Callable[[dict[str, Any]], object] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    overrides: Names = (),
    progress: bool | None = None,
) -> dict[str, Any]:
    """Trains, evaluates and dumps, and returns the report that `oxteam train --json` prints.

    Other Python threads run meanwhile, and must not change the frames. Ctrl-C saves a checkpoint
    to `trainer.output`, and then raises `KeyboardInterrupt`.

    Args:
        config: A dict with the sections of a TOML config, or the path of one.
        data: The rows to train on, in place of `dataset.files`.
        eval_data: The rows to evaluate on, in place of `eval.files` or a hold-out.
        on_epoch: Gets a dict after each epoch, with `epoch` (from 0), `seconds`, `train` and
            `eval`. It runs on this thread while training waits, and its exception ends the run.
        resume: Goes on from the newest checkpoint, if there is one.
        overwrite: Replaces an earlier run's model and checkpoints.
        overrides: Texts as `--set` takes them, such as "trainer.epochs=3".
        progress: Whether to show a bar. By default there is one in a terminal or a notebook.
    """
    if not (on_epoch is None or callable(on_epoch)):
        raise TypeError(f"on_epoch must be a function, but is {type(on_epoch).__name__}")
    callback = None if on_epoch is None else lambda epoch: on_epoch(json.loads(epoch))
    flags = {"trains": True, "resume": resume, "overwrite": overwrite, "on_epoch": callback}
    return _run(to_config(config, overrides), data, eval_data, flags, progress)


def infer(
    config: Config,
    data: Data | None = None,
    *,
    overrides: Names = (),
    progress: bool | None = None,
) -> dict[str, Any]:
    """Runs a trained model forward over labelled rows, as `oxteam infer` does.

    The weights are those of `trainer.init_from`, or else of the model in `trainer.output`. The
    report has the rows' metrics under `train`. The arguments are as for `train`.
    """
    flags = {"trains": False, "resume": False, "overwrite": False, "on_epoch": None}
    return _run(to_config(config, overrides), data, None, flags, progress)


def _run(
    config: _native.Config,
    data: Data | None,
    eval_data: Data | None,
    flags: dict[str, Any],
    progress: bool | None,
) -> dict[str, Any]:
    rows, eval_rows = (None if it is None else to_data(it) for it in (data, eval_data))
    bar = make_bar(progress)
    try:
        report: dict[str, Any] = json.loads(
            _native.run(config, rows, eval_rows, flags | {"bar": bar})
        )
    finally:
        if bar is not None:
            bar.close()
    return report
