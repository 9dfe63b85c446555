"""The round of a member that samples every slot, as TRL's step does."""

from contest import Contest, Showing, count_tokens, varying_reward
from stopwatch import Stopwatch

from dgrpo.node.policy.groups import Group
from dgrpo.node.round.assembly import build_trainer
from dgrpo.node.round.batching import Pass, accepted_entries, build_batch
from dgrpo.node.round.checking import check, without_verifiers
from dgrpo.node.round.contributing import contribute
from dgrpo.node.round.updating import apply_round
from dgrpo.node.swarm.deal import deal
from dgrpo.node.swarm.records import encode_contribution
from dgrpo.node.tasks.task import Chat

ME = "me"


def run(contest: Contest, short_prompts: bool) -> tuple[Showing, float, list[Chat], list[Group]]:
    """Also the seconds that checking a peer's tokens would add, each round's prompts, and the first batch."""
    trainer = build_trainer(contest.manifest, contest.local)
    # No stop tokens, so that both sides sample the same number of tokens.
    object.__setattr__(trainer.model, "stop_tokens", ())
    trainer.task.reward = lambda _, text: varying_reward(text)
    if short_prompts:
        trainer.task.prompt = lambda row: [{"role": "user", "content": row.question}]
    saving = trainer.learner.optimiser.register_step_pre_hook(
        lambda *_: contest.save_gradient("dgrpo", trainer.model.network)
    )
    watch, counts, chats = Stopwatch(contest.clock), count_tokens(trainer.model.network), []
    for round_number in range(1, contest.rounds + 2):
        dealt = deal(contest.manifest, round_number, len(trainer.dataset.training), [ME])
        chats += [trainer.task.prompt(trainer.row(slot.row)) for slot in dealt[ME] if not slot.sample]
        with watch.timing("sample"):
            completions = contribute(trainer, dealt[ME])
            body = encode_contribution(completions)
        with watch.timing("rewards"):
            verdict = check(without_verifiers(trainer), ME, dealt[ME], body)
        passes = [Pass(dealt, {ME: verdict}, {ME: body})]
        if round_number == 1:
            first_batch = build_batch(trainer, accepted_entries(trainer, passes))
            started = contest.clock()
            assert check(trainer, ME, dealt[ME], body) == verdict
            seed_check = contest.clock() - started
        with watch.timing("update"):
            summary = apply_round(trainer, round_number, passes)
        assert summary.groups_with_signal == contest.manifest.grpo.prompts
        counts.update(sampled=sum(len(each.tokens) for each in completions))
        if round_number == 1:
            saving.remove()
            watch.seconds.clear()
            counts.clear()
    steps = watch.means(contest.rounds)
    showing = Showing(
        sum(steps.values()),
        steps,
        contest.peak_megabytes(),
        counts["processed"] / contest.rounds,
        counts["sampled"] / contest.rounds,
    )
    return showing, seed_check, chats, first_batch
