"""What a late joiner concludes from the members' welcomes. No I/O.

Its own failure to reach a member proves nothing, since its route may be the broken one. Nor does the word of a member
that was cut off, which thinks all others lost, and may have told the registry so.
"""

from __future__ import annotations

from collections.abc import Iterable, Set


class Joining:
    def __init__(self, live: Set[int], presumed_dead: Iterable[int], needs_live_member: bool) -> None:
        self._live = live
        self.needs_live_member = needs_live_member  # The join fails if all members turn out to be gone.
        self.presumed_dead = set(presumed_dead)  # Their ports may be anyone's now, so they are not dialled.
        self.unanswered = set(live) - self.presumed_dead
        self.unreachable: set[int] = set()
        self.busy: set[int] = set()  # They have accepted the connection and said nothing, and are not waited for.
        self._vouched: dict[int, set[int]] = {}  # Whom each member holds to be alive.
        self._claims: dict[int, set[int]] = {}  # Whom it holds to be lost, until that is believed.

    def welcome(self, sender: int, lost: Iterable[int], live: Iterable[int]) -> None:
        self._vouched[sender] = {sender, *live}
        self._claims[sender] = set(lost)

    def stop_waiting_for(self, member: int) -> None:
        """It has answered, or is lost."""
        for members in (self.unanswered, self.busy, self.presumed_dead):
            members.discard(member)

    def excuse(self, members: Iterable[int]) -> None:
        self.busy |= self.unanswered.intersection(members)
        self.unanswered -= self.busy

    def next_believed(self) -> set[int] | None:
        """The workers that the next credible member holds to be lost.

        A member that is in a majority is believed at once. Otherwise all must answer, and the largest group goes first.
        """
        greeted = self._live - self.presumed_dead
        for sender in sorted(self._claims, key=lambda each: (-len(self._vouched[each]), each)):
            majority = len(self._vouched[sender] & greeted) > len(self._claims[sender] & greeted)
            if sender in self._live and (majority or not self.unanswered):
                return self._claims.pop(sender)
        return None

    def _vouched_for(self) -> set[int]:
        return set[int]().union(*(vouched for sender, vouched in self._vouched.items() if sender in self._live))

    def revive(self) -> set[int]:
        """Once all have answered: those that were presumed dead, and that a member holds to be alive. Greet them."""
        revived = set() if self.unanswered else self.presumed_dead & self._vouched_for()
        self.presumed_dead -= revived
        self.unanswered |= revived
        return revived

    def awaited(self) -> set[int]:
        """Those that have not answered, and those out of reach that the job has not given up."""
        if self.busy and not self._vouched:  # Only the busy members could say whether those are alive.
            return self.unanswered | self.unreachable
        return self.unanswered | (self.unreachable & self._vouched_for())
