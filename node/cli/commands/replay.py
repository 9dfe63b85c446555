"""The `replay` command, which audits a ledger by training on it again."""

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

from dgrpo.node.cli import options, stored_home
from dgrpo.node.cli.heavy_imports import heavy_imports
from dgrpo.node.cli.views.progress import showing_progress
from dgrpo.node.cli.views.terminal import print_json
from dgrpo.node.config.local import Local, existing_file
from dgrpo.node.errors import Halt, InputError
from dgrpo.node.escaping import escaped
from dgrpo.node.metrics.measures import RoundSummary, total
from dgrpo.node.paths import user_path
from dgrpo.node.store.home import Home
from dgrpo.node.store.read_only_ledger import read_only_ledger
from dgrpo.node.swarm.identity import short
from dgrpo.node.tasks.reward_files import reward_files

if TYPE_CHECKING:
    from dgrpo.node.history.replay import Audit


def replay(
    home_folder: options.HomeFolder = options.DEFAULT_HOME,
    data: options.DataCopy = None,
    rewards: options.Rewards = None,
    model: stored_home.BaseModelCopy = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    judge: options.JudgeAssignments = None,
    as_json: options.AsJson = False,
) -> None:
    """Audit a home's ledger.

    It checks the ledger, trains on it again from the base model, and compares the weights.
    """
    home = Home(user_path(home_folder).absolute())
    if not home.ledger_file.is_file():
        raise InputError(f"there is no ledger to replay at {home.ledger_file}")
    copy = existing_file(data, "--data") if data else None
    given = Local(device=device, threads=threads, data=copy, judge=options.local_judge(judge))
    given = replace(given, rewards=reward_files(rewards))
    local = stored_home.local_from_home(stored_home.remembered_if_readable(home), given, model)
    # Held-out rows are not trained on, and a stranger's home does not get to name the judge's model.
    local = replace(local, judge=given.judge, precision=None, eval_data=None)
    with heavy_imports():
        from dgrpo.node.history.replay import replay as audit_home

    with read_only_ledger(home) as ledger, showing_progress(None) as progress:

        def show(summary: RoundSummary) -> None:
            tally = total(summary.senders.values())
            progress.round(summary.round, tally.reward, tally.length, f"weights {summary.weights_digest[:8]}")

        audit = audit_home(home, ledger, local, show)
    if as_json:
        print_json(audit)
    else:
        _print_audit(audit)
    if false := next((each for each in audit.strikes if not each.upheld), None):
        raise Halt(f"the strike against {short(false.peer_id)} in round {false.round} is not upheld here")


def _print_audit(audit: "Audit") -> None:
    for strike in audit.strikes:
        verdict = f"{'upheld' if strike.upheld else 'NOT upheld'}: {escaped(strike.evidence)}"
        print(f"Round {strike.round}: strike against {short(strike.peer_id)}, {verdict}.")
    for round_number, count in Counter(each.round for each in audit.changed_rewards).items():
        print(
            f"Round {round_number}: {count} of its rewards would differ today, since the release that wrote "
            "it misread some answers. The replay used the recorded ones, which --json lists."
        )
    for peer, round_number in audit.evicted.items():
        print(f"Round {round_number}: {short(peer)} was evicted.")
    for each in audit.amendments:
        print(f"Round {each.round - 1}: the members agreed on the founder's amendment: {each.text}.")
    print(f"Swarm {audit.swarm_id}: every signature holds, and rounds 1 to {audit.round} replay.")
    if audit.vouched_round is not None:
        print(
            f"Members signed for the replayed weights up to round {audit.vouched_round}, "
            "as they sign for a round in the next."
        )
    if audit.checkpoint_round is not None:
        print(f"The checkpoint holds those of round {audit.checkpoint_round}.")
    print(f"Weights digest: {audit.weights_digest}")
