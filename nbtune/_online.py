"""Online mode: the race is spread over the real calls, one launch to each."""

from __future__ import annotations

import dataclasses
import threading
from typing import Any

from ._advice.facts import with_facts
from ._backends import Launch, device_for
from ._backends.binding import noting
from ._call import Call
from ._candidates import Entry
from ._errors import TuningError, is_declining
from ._plans import UNABLE, LaunchPlan, Memory
from ._race import Proposals
from ._race.runs import is_refusal, milliseconds, users_timer
from ._race.sampler import Sampler
from ._race.vetting import vet
from ._store.records import Record, Result
from ._tuning_state import TuningState, failure, merge

ROUNDS = 5


def online_plan(state: TuningState, memory: Memory) -> LaunchPlan:
    place, races = (state.settings.cache_dir, state.address.text), memory.online_races
    if place not in races or races[place].finished:
        races[place] = _OnlineRace(state)
    return _OnlinePlan(state, races[place])


class _OnlineRace:
    """What the calls for one key share. It keeps no call's arguments."""

    def __init__(self, state: TuningState) -> None:
        record = state.current(state.stored())
        self.failures = vet(state, state.ranking(record))
        leader = state.prepare_leader(record)
        if state.options.max_trials is None:
            wanted, ruled_out = state.screen(state.settled(record, leader is not None))
            self.failures += ruled_out
        else:
            strategy = state.options.strategy or "exhaustive"
            wanted = Proposals(state, record, strategy).ask(state.options.max_trials)
        self.failures += vet(state, wanted)
        declined = state.call.declined or {}
        wanted = [e for e in wanted if not (e.candidate.is_unproven and e.result.id in declined)]
        self.record, self.entries = record, [*filter(None, [leader]), *wanted]
        if not self.entries:
            raise state.nothing_works(merge(record, self.failures))
        self.sampler = Sampler(len(self.entries), ROUNDS, budget_ms=float("inf"))
        self._turns = iter(self.sampler)
        self.turn: int | None = next(self._turns)
        self.warm: set[Entry] = set()
        self.lock = threading.Lock()

    @property
    def finished(self) -> bool:
        return self.turn is None

    def note(self, ms: float) -> None:
        """Take the time of the entry whose turn it is."""
        assert self.turn is not None
        self.sampler.add(self.turn, ms)
        self.turn = next(self._turns, None)

    def drop(self, result: Result) -> None:
        """Take out the entry whose turn it is."""
        assert self.turn is not None
        self.failures.append(result)
        self.sampler.drop(self.turn)
        self.turn = next(self._turns, None)

    def conclude(self, state: TuningState) -> Record:
        timed = [
            dataclasses.replace(self.entries[index].result, **standing._asdict())
            for index, standing in self.sampler.standings().items()
        ]
        timed = with_facts(state, state.call, timed)
        with state.locked():
            stored = state.current(state.stored())
            if stored.timed != self.record.timed:  # Another process finished first.
                return stored
            record = merge(stored, [*timed, *self.failures], state.work(state.call))
            record = dataclasses.replace(record, check="online")
            state.save(record)
        state.announce(record, ())
        return record


class _OnlinePlan(LaunchPlan):
    is_settled = False

    def __init__(self, state: TuningState, race: _OnlineRace) -> None:
        super().__init__(race.entries, "an online race that is under way")
        self._race, self._spec, self._source = race, state.spec, state.address.checksum

    def launch(self, call: Call, memory: Memory) -> Any:
        race = self._race
        if race.finished:
            return UNABLE
        if not race.lock.acquire(blocking=False):  # Another thread is being timed.
            return super().launch(call, memory)
        if noting.binding:
            noting.binding._forget()
        try:
            while race.turn is not None:
                entry, launch = race.entries[race.turn], None
                try:
                    launch = entry.prepare(call, self.builds)
                    memory.last = entry
                    return self._timed(entry, launch, call)
                except Exception as error:
                    if not is_refusal(error):
                        raise
                    race.drop(failure(entry, "refused", error))
                    # A launcher that was refused half way may have changed the arguments.
                    if launch and not (isinstance(error, TuningError) and is_declining(error)):
                        raise
        finally:
            race.lock.release()
            if race.finished:
                race.conclude(TuningState(self._spec, self._source, call))
        return UNABLE

    def _timed(self, entry: Entry, launch: Launch, call: Call) -> Any:
        race, device = self._race, device_for(call, [entry.candidate.target])
        if device.is_capturing():
            return launch()
        returned: list[Any] = []
        times: list[float] = []

        def once() -> Any:
            if returned:
                times.append(times[0])
            else:
                with device.timer(None) as timer:
                    times.append(timer(lambda: returned.append(launch())))
            return returned[0]

        if do_bench := self._spec.options.do_bench:
            given = users_timer(do_bench)(once)
            if len(times) <= 1:  # A timer that repeats its call has timed nothing.
                race.note(milliseconds(given))
                return once()
        result = once()
        if entry in race.warm:  # A first launch also loads code.
            race.note(times[0])
        race.warm.add(entry)
        return result
