"""Counts what happens in one sequence's rounds."""

from dataclasses import dataclass, field

from eagle3_gguf.drafters.tree import Tree
from eagle3_gguf.results import Stats

# A matched drafter gets a third or more of its first guesses right on familiar text. A wrong one gets a few
# in a hundred.
NEAR_ZERO_ACCEPTANCE = 0.05
ROUNDS_TO_JUDGE = 20


@dataclass
class RoundCounters:
    """The running totals from which an answer's `Stats` are worked out."""

    prompt_seconds: float = 0.0
    seconds: float = 0.0
    rounds: int = 0
    drafted_rounds: int = 0
    drafted: int = 0
    accepted_at: list[int] = field(default_factory=list)  # by depth
    guesses: int = 0  # the drafter's first guesses, verified or not
    right_guesses: int = 0
    cached_tokens: int = 0
    reused_graphs: int = 0
    python_seconds: float = 0.0
    plain_seconds: float = 0.0  # the planner's estimate for the same tokens with no drafts

    def count_round(self, tree: Tree, accepted: int) -> None:
        self.rounds += 1
        self.drafted_rounds += len(tree) > 1
        self.drafted += len(tree) - 1
        self.accepted_at += [0] * (max(tree.depths) - len(self.accepted_at))
        for depth in range(accepted):
            self.accepted_at[depth] += 1

    def count_guess(self, right: bool) -> None:
        self.guesses += 1
        self.right_guesses += right

    @property
    def acceptance_is_near_zero(self) -> bool:
        return self.guesses >= ROUNDS_TO_JUDGE and self.right_guesses <= NEAR_ZERO_ACCEPTANCE * self.guesses

    def stats(self, prompt_tokens: int) -> Stats:
        accepted, prefilled = sum(self.accepted_at), prompt_tokens - self.cached_tokens
        return Stats(
            tokens_per_second=(self.rounds + accepted) / self.seconds if self.seconds else 0.0,
            prompt_tokens_per_second=prefilled / self.prompt_seconds if self.prompt_seconds else 0.0,
            rounds=self.rounds,
            acceptance_length=1 + accepted / max(self.rounds, 1),
            acceptance_by_depth=[count / self.drafted_rounds for count in self.accepted_at],
            draft_n=self.drafted,
            draft_n_accepted=accepted,
            seconds=self.seconds,
            prompt_seconds=self.prompt_seconds,
            drafted_rounds=self.drafted_rounds,
            python_seconds=self.python_seconds,
            cached_tokens=self.cached_tokens,
            graph_reuse=min(self.reused_graphs / max(self.rounds, 1), 1.0),
        )
