"""Logs to a run of Weights & Biases, which gets the scalars and the training settings, and nothing else."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel

from dgrpo.node.errors import InputError, first_line
from dgrpo.node.metrics.sinks.scalars import SPLITS, Scalars, Split
from dgrpo.node.store.files import replacing
from dgrpo.node.store.home import read_stored
from dgrpo.node.swarm.manifest import Manifest

if TYPE_CHECKING:
    import wandb

log = logging.getLogger(__name__)

DEFAULT_PROJECT = "dgrpo"
FINISH_SECONDS = 20.0
# How often W&B writes out its log.
FLUSH_SECONDS = 0.1
_SETTINGS_SENT = ("grpo.", "sampling.", "lora.", "model.name", "task.name", "arithmetic", "defenses", "seed")


@dataclass(frozen=True)
class Run:
    """What Weights & Biases is told of a run. It resumes any earlier one with this id."""

    id: str
    name: str
    group: str | None
    # As published, without paths.
    manifest: Manifest
    # Where its own files go.
    folder: Path | None


class Logged(BaseModel):
    """What an offline run has been given. Unlike the server, it cannot be asked."""

    version: Literal[1] = 1
    last_rounds: dict[Split, int] = dict.fromkeys(SPLITS, -1)


class WandbRun:
    def __init__(self, run: "wandb.Run") -> None:
        self._run = run
        self._file = Path(run.settings.wandb_dir) / f"dgrpo-{run.id}.json"
        # W&B's own step may only grow, and an evaluation ends after later rounds do.
        for split in SPLITS:
            run.define_metric(f"{split}/*", step_metric=_step_name(split))
        run.define_metric("swarm/*", step_metric=_step_name("train"))
        if run.offline:
            self.last_rounds = (read_stored(self._file, Logged, "delete it") or Logged()).last_rounds
        else:
            self.last_rounds = {split: run.summary.get(_step_name(split), -1) for split in SPLITS}

    def write(self, scalars: Scalars) -> None:
        self._run.log({_step_name(scalars.split): scalars.round, **scalars.values})
        self.last_rounds[scalars.split] = scalars.round

    def flush(self) -> None:
        if self._run.offline:
            # W&B has no call for this. A node that is killed meanwhile repeats a round, and loses none.
            time.sleep(3 * FLUSH_SECONDS)
            with replacing(self._file) as draft:
                draft.write_text(Logged(last_rounds=self.last_rounds).model_dump_json(), encoding="utf-8")


def require_wandb() -> None:
    """Raise InputError unless wandb is installed, and is logged in or set to work offline."""
    if not find_spec("wandb"):
        raise InputError("--wandb needs the package wandb; install it with: pip install wandb")
    import wandb

    try:
        is_online = wandb.setup().settings.mode in ("online", "shared")
        may_log = not is_online or wandb.login(verify=False, prompt=False)
    except (wandb.Error, ValueError) as error:
        raise InputError(f"--wandb: {first_line(error)}") from None
    if not may_log:
        raise InputError(
            "--wandb needs a login: run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline"
        )


@contextmanager
def open_wandb_run(wanted: Run) -> Iterator[WandbRun]:
    """Begin a run, or resume it. W&B's own environment variables come first."""
    import wandb

    settings = wandb.Settings(
        # By default it sends the output and the command line, which hold invites, and the machine's details.
        console="off",
        host=wanted.name,
        disable_code=True,
        disable_git=True,
        save_code=False,
        x_disable_meta=True,
        x_disable_machine_info=True,
        x_disable_stats=True,
        x_save_requirements=False,
        silent=True,
        finish_timeout=FINISH_SECONDS,
        x_transaction_log_flush_interval=FLUSH_SECONDS,
    )
    with wandb.init(
        project=os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT,
        id=os.environ.get("WANDB_RUN_ID") or wanted.id,
        name=os.environ.get("WANDB_NAME") or wanted.name,
        group=os.environ.get("WANDB_RUN_GROUP") or wanted.group,
        dir=os.environ.get("WANDB_DIR") or wanted.folder,
        config={
            key: value for key, value in wanted.manifest.flat().items() if key.startswith(_SETTINGS_SENT)
        },
        resume="allow",
        reinit="create_new",
        settings=settings,
    ) as run:
        log.info("Weights & Biases has this run at %s", run.settings.sync_dir if run.offline else run.url)
        yield WandbRun(run)


def _step_name(split: Split) -> str:
    return f"{split}/global_step"
