"""The rounds whose weights a home can give back, for `fork`, `export` and `eval`. Its node may be running."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from pydantic import ValidationError

from dgrpo.node.config.local import Local
from dgrpo.node.daemon.status import Status
from dgrpo.node.errors import Halt, InputError, first_line
from dgrpo.node.history.base_model import load_base_model
from dgrpo.node.metrics.measures import Evaluation, RoundSummary, best_round
from dgrpo.node.policy.training.learner import Learner
from dgrpo.node.protocol.membership.genesis import Genesis, make_genesis
from dgrpo.node.protocol.messages.blobs import ORIGIN
from dgrpo.node.round.amending import follow
from dgrpo.node.round.assembly import build_trainer, require_same_digests
from dgrpo.node.round.checker import Checker
from dgrpo.node.round.resuming import recall_evidence, resume, stored_weights
from dgrpo.node.round.updating import apply_commit
from dgrpo.node.store.best import kept_weights
from dgrpo.node.store.blob_store import BlobStore
from dgrpo.node.store.home import Home, Remembered, read_stored
from dgrpo.node.store.ledger import Ledger, open_ledger
from dgrpo.node.store.read_only_ledger import read_only_ledger
from dgrpo.node.store.recovery import checkpoint_headers, signs_of_swarm, sound_genesis, surviving_genesis
from dgrpo.node.store.weights_file import read_weights
from dgrpo.node.swarm.identity import Key
from dgrpo.node.swarm.manifest import Manifest

log = logging.getLogger(__name__)

# Stands for the id of a swarm that no remaining file names.
UNKNOWN_SWARM = bytes(32)


class Weights(NamedTuple):
    round: int
    # It holds the weights after that round. Its optimiser may differ from the node's.
    learner: Learner


class History:
    def __init__(
        self, home: Home, remembered: Remembered, ledger: Ledger, genesis: Genesis, swarm: bytes
    ) -> None:
        """`swarm` is the record's id, unless the record stands in for one that is lost."""
        self.home = home
        self.remembered = remembered
        self.genesis = genesis
        self.swarm = swarm
        self._ledger = ledger
        # These first, since a running node writes them after its ledger.
        headers = {path: each for path, each in checkpoint_headers(home).items() if each.swarm == swarm}
        chain = ledger.chain(genesis)
        self.amendments = chain.amendments
        # The last good round, if the members have agreed to halt.
        self.halted_at = _reported_halt(home) if chain.halted_at is None else chain.halted_at
        self.held_out = {
            at: Evaluation.model_validate_json(each) for at, each in ledger.evaluations().items()
        }
        self._kept = headers[home.best_file].round if home.best_file in headers else None
        end, first = max(1, chain.height.round), ledger.first_round()
        starts = list(stored_weights(home, ledger.sync_points()))
        leading_on = [at for at, _ in starts if first - 1 <= at < end]
        self._replayable = range(min(leading_on, default=end) if first else 0, end)
        # A file is good for its own round, whatever the ledger has pruned or lost.
        self._files: dict[int, list[Path]] = defaultdict(list)
        for path, header in headers.items():
            self._files[header.round].append(path)
        for round_number, path in starts:
            if path.suffix == ".gz":
                self._files[round_number].append(path)

    @property
    def last(self) -> int:
        """The last round whose weights can be given, and that is not past a halt."""
        agreed = self._replayable.stop - 1
        limit = agreed if self.halted_at is None else min(agreed, self.halted_at)
        rounds = [at for at in (limit, *self._files) if self._has(at) and not self.is_past_halt(at)]
        return max(rounds, default=limit)

    @property
    def best(self) -> int | None:
        """The round with the best held-out reward, or None until a trained round has been measured."""
        if self._kept and self._kept not in self.held_out and not self.is_past_halt(self._kept):
            # The ledger has lost its figure.
            return self._kept
        rounds = [at for at in self.held_out if self._has(at) and not self.is_past_halt(at)]
        return best_round({at: self.held_out[at] for at in rounds}) if any(rounds) else None

    def manifest_of(self, round_number: int) -> Manifest:
        """Return the settings that a round went by."""
        return self.amendments.in_round(round_number).manifest

    def is_past_halt(self, round_number: int) -> bool:
        return self.halted_at is not None and round_number > self.halted_at

    def require(self, round_number: int) -> None:
        """Raise unless this home can give a round's weights."""
        if self._has(round_number):
            return
        held = self._replayable
        spans = [f"{held[0]} to {held[-1]}"] if len(held) > 1 else list(map(str, held))
        spans += [
            f"{at} (its best)" if at == self._kept else str(at)
            for at in sorted(self._files)
            if at not in held
        ]
        if not spans:
            raise InputError(f"{self.home.folder} has no weights from which its pruned ledger leads on")
        raise InputError(
            f"there is no round {round_number}: this home has rounds {', '.join(spans)}"
            + ("; --keep-rounds and --keep-snapshots decide how far back that goes" if held.start else "")
        )

    def weights_at(self, round_number: int, local: Local, *, or_stored: bool = False) -> Weights:
        """Return the weights after a round, from a file if there is one, or else by training again.

        Training needs the swarm's data. With `or_stored`, if it fails the latest stored round is taken.
        """
        local = local.with_revisions_of(self.genesis)
        found = self._from_files([round_number], local)
        try:
            found = found or self._trained_to(round_number, local)
        except (Halt, InputError) as error:
            others = [at for at in self._files if at not in (0, round_number) and not self.is_past_halt(at)]
            cause = f"round {round_number} is in no sound file, and cannot be trained again: {error}"
            if not (or_stored and (found := self._from_files(sorted(others, reverse=True), local))):
                way_out = f"; --round {max(others)} needs no training" if others and not or_stored else ""
                raise type(error)(cause + way_out) from None
            log.warning("%s; taking round %d, the latest that is stored", cause, found.round)
        if not self.recorded(found):
            log.warning(
                "these weights are not bit for bit the node's after round %d; in native arithmetic, training "
                "its rounds again gives the same ones only on its hardware, software and --device",
                found.round,
            )
        return found

    def recorded(self, weights: Weights) -> bool:
        """Return whether the node had these very weights, as far as its ledger still says."""
        stored = next(self._ledger.summaries(after=weights.round - 1), None)
        summary = RoundSummary.model_validate_json(stored) if stored else None
        if summary is None or summary.round != weights.round:
            return True
        return summary.weights_digest == weights.learner.weights_digest().hex()

    def _has(self, round_number: int) -> bool:
        return round_number in self._files or round_number in self._replayable

    def _require_own_files(self, digests: Mapping[str, str]) -> None:
        # A record that stands in for a lost one may have no digests.
        if self.genesis.digests:
            require_same_digests(self.genesis.manifest, digests, self.genesis.digests)
        # In a heterogeneous swarm, the founding record says nothing of this member's model.
        if self.remembered.digests and not digests.items() <= self.remembered.digests.items():
            raise InputError(f"{self.home.folder} trains another model than this one; name it with --model")

    def _from_files(self, rounds: list[int], local: Local) -> Weights | None:
        """Return the first of these rounds that is in a sound file. It needs only the base model."""
        if not (rounds := [at for at in rounds if at == 0 or at in self._files]):
            return None
        learner, digests = load_base_model(self.genesis.manifest, local)
        self._require_own_files(digests)
        origin, like = self.home.weights_folder / ORIGIN, learner.weights()
        is_founders_model = digests.items() <= self.genesis.digests.items()
        is_fork = origin.exists() or (self.genesis.origin is not None and is_founders_model)
        for round_number in rounds:
            origins = [origin] if is_fork and round_number == 0 else []
            for path in [*self._files.get(round_number, []), *origins]:
                try:
                    is_checkpoint = path.suffix == ".safetensors"
                    learner.reset_to(
                        kept_weights(path, self.swarm, round_number, like)
                        if is_checkpoint
                        else read_weights(path, like)
                    )
                except Halt as error:
                    log.warning("%s; going on without it", error)
                else:
                    return Weights(round_number, learner)
            if round_number == 0 and not is_fork:
                return Weights(0, learner)
        return None

    def _trained_to(self, round_number: int, local: Local) -> Weights:
        home, ledger, genesis = self.home, self._ledger, self.genesis
        if round_number not in self._replayable or not round_number:
            raise Halt("the ledger does not lead to it")
        trainer = build_trainer(genesis.manifest, replace(local, engine=None))
        self._require_own_files(trainer.digests)
        rounds = range(self._replayable.start, round_number + 1)
        reached = resume(trainer, home, genesis, rounds, ledger.sync_points())
        log.info("training again from round %d to round %d", reached, round_number)
        for summary in map(RoundSummary.model_validate_json, ledger.summaries()):
            if summary.round <= reached:
                recall_evidence(trainer, summary)
        for chain, commit, _ in ledger.history(genesis, since=reached + 1):
            if chain.height.round > round_number:
                break
            follow(trainer, chain.amendments.settings)
            apply_commit(trainer, Checker(trainer, chain), commit, BlobStore(home.weights_folder))
        return Weights(round_number, trainer.learner)


@contextmanager
def open_history(home: Home, remembered: Remembered, rules: Manifest | None = None) -> Iterator[History]:
    """Open a home's history. Without a usable ledger, that is the rounds in its files of weights.

    `rules` is the published manifest that the user gave, for a home that has lost its founding record.
    """
    with ExitStack() as stack:
        try:
            # A stack of its own, whose exit turns SQLite's errors into Halt.
            with ExitStack() as attempt:
                ledger = attempt.enter_context(read_only_ledger(home))
                genesis = sound_genesis(ledger)
                history = History(home, remembered, ledger, genesis, genesis.swarm)
                stack.push(attempt.pop_all())
        except (Halt, ValidationError) as error:
            genesis, swarm = _without_ledger(home, remembered, rules, first_line(error))
            scratch = Path(stack.enter_context(TemporaryDirectory()))
            empty = stack.enter_context(open_ledger(scratch / home.ledger_file.name))
            history = History(home, remembered, empty, genesis, swarm)
        yield history


def _without_ledger(
    home: Home, remembered: Remembered, rules: Manifest | None, cause: str
) -> tuple[Genesis, bytes]:
    """Return the founding record, or one made of `rules` to stand in for it, and the swarm's id."""
    if not signs_of_swarm(home):
        raise InputError(f"the node in {home.folder} has no weights, and {cause}")
    genesis = surviving_genesis(home)
    if not (genesis or rules):
        raise InputError(
            f"{cause}, and the home has no other copy of its founding record; copy {home.genesis_file.name} "
            "from another member's home, or give `export` or `fork` the swarm's manifest with --swarm FILE "
            "or --preset NAME, and its base model with --model if that differs"
        )
    log.warning("%s; going on with the weights that are stored", cause)
    if genesis:
        return genesis, genesis.swarm
    assert rules
    swarm = next((each.swarm for each in checkpoint_headers(home).values()), UNKNOWN_SWARM)
    return make_genesis(rules, Key.generate().peer_id, remembered.digests), swarm


def _reported_halt(home: Home) -> int | None:
    try:
        status = read_stored(home.status_file, Status)
    except InputError:
        # A power cut can empty that file.
        return None
    return status.halted_at if status else None
