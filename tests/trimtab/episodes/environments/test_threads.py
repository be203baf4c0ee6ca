"""Sync tools that need the main thread, and slow ones that must overlap. Barriers stand in for timing."""

import asyncio

import pytest

from tests.trimtab.episodes.environments.rehearsing import job_with, rehearse
from trimtab.config.user_code.errors import EnvironmentFailed
from trimtab.episodes.environments.service import EnvironmentService, EnvironmentSettings
from trimtab.episodes.hosts.supervisor import HostPool
from trimtab.episodes.rewards.reward_set import RewardSet
from trimtab.errors import InputError
from trimtab.live.launch import dry_run

EPISODES = 200
CODE = f'''
import asyncio, contextlib, re, signal, sqlite3, subprocess, threading, time

DATABASE = sqlite3.connect(":memory:")
OWN_CLASS = sqlite3.connect(":memory:", factory=sqlite3.Connection)
CURSOR = DATABASE.cursor()
CURSOR.executescript("create table counter (n); insert into counter values (0)")
EVERYONE = threading.Barrier({EPISODES})

def late(*_):
    raise TimeoutError("too late")

@contextlib.contextmanager
def limit(seconds):
    previous = signal.signal(signal.SIGALRM, late)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)

def limited(code, seconds):
    with limit(seconds):
        return eval(code)

def unseen(code):
    """Nothing in this function shows what it will do."""
    return eval(code)

def spin():
    while True:
        pass

def poll():
    while True:
        DATABASE.execute("select 1")
        time.sleep(0.01)

def refuse():
    raise ValueError("message 7 is in a different thread")

def compute(seconds):
    began = time.thread_time()
    while time.thread_time() < began + seconds:
        pass
    return threading.current_thread().name

def check(given):
    from math_verify import parse, verify
    return verify(parse("$1/2$"), parse(given))

def count():
    EVERYONE.wait()
    (n,) = CURSOR.execute("select n from counter").fetchone()
    time.sleep(0.001)
    CURSOR.execute("update counter set n = ?", [n + 1])
    return n

def insistent():
    return signal.signal(signal.SIGUSR2, late).name

def marked():
    return insistent()

marked.main_thread = True
TOOLS = [limited, unseen, check, count, insistent, marked]

class Env:
    def __init__(self):
        signal.signal(signal.SIGTERM, late)
        signal.signal(signal.SIGALRM, late)
        self.database, self.thread = sqlite3.connect(":memory:"), threading.get_ident()

    def reset(self, **row):
        pass

    def wait(self):
        EVERYONE.wait()
        return self.thread == threading.get_ident()

    def submit(self):
        self.database.execute("select 1")
        return self._within_limit()

    def _within_limit(self):
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        time.sleep(999)
'''
TOO_LATE = str({"error": "too late"})


@pytest.fixture
def with_host(tmp_path):
    """Await `play(use)`, where `use(name, episode, **arguments)` calls a tool in one host, and gives its result."""
    (file := tmp_path / "env.py").write_text(CODE)

    async def main(play, episodes, timeout_s):
        hosts = HostPool(
            EnvironmentSettings(f"{file}:TOOLS", f"{file}:Env", timeout_s, RewardSet({}, {}), 60, 100), 1, None
        )

        async def use(name, episode=0, **arguments):
            return (
                await host.call(EnvironmentService.use_tools, 0, episode, [{"name": name, "arguments": arguments}])
            )[0][0]

        try:
            await hosts.start()
            host = hosts.emptiest()
            await host.call(EnvironmentService.open, 0, {}, episodes)
            return await play(use)
        finally:
            await hosts.stop()

    return lambda play, episodes=1, timeout_s=60: asyncio.run(main(play, episodes, timeout_s))


def everywhere(use, name, **arguments):
    return asyncio.gather(*(use(name, episode, **arguments) for episode in range(EPISODES)))


def test_what_needs_the_main_thread_works_from_the_first_call(with_host):
    async def play(use):
        for code in ("time.sleep(999)", "re.match('(a+)+b', 'a' * 99)", "9 ** 9 ** 9"):
            assert await use("limited", code=code, seconds=0.1) == TOO_LATE
        assert await use("limited", code="1 + 1", seconds=60) == "2"
        assert await use("submit") == TOO_LATE
        assert [await use("check", given=each) for each in ("$0.5$", "$3$")] == ["True", "False"]
        assert await use("unseen", code="asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, 7))") == "7"

    with_host(play)


def test_an_alarm_that_could_not_be_foreseen_rings_and_moves_its_tool_to_the_main_thread(with_host):
    async def play(use):
        assert await use("unseen", code="limited('spin()', 0.05)") == TOO_LATE
        assert await use("unseen", code="limited('time.sleep(999)', 0.05)") == TOO_LATE
        assert [await use("unseen", code="limited('compute(0.1)', 60)") for _ in range(2)] == ["MainThread"] * 2

    with_host(play)


def test_slow_calls_overlap_even_with_a_shared_database_and_each_runs_once(with_host):
    async def play(use):
        assert await everywhere(use, "wait") == ["True"] * EPISODES
        assert sorted(map(int, await everywhere(use, "count"))) == list(range(EPISODES))

    with_host(play, EPISODES)


def test_a_hung_call_frees_the_main_thread_and_the_database_and_queueing_is_no_timeout(with_host):
    async def play(use):
        for name, more in (("limited", {"seconds": 999}), ("unseen", {})):
            hung = asyncio.create_task(use(name, 0, code="DATABASE.execute('select 1') and time.sleep(999)", **more))
            await asyncio.sleep(0.2)
            assert await use(name, 1, code="DATABASE.execute('select 1') and time.sleep(0.3)", **more) == "None"
            with pytest.raises(EnvironmentFailed, match=f"{name} took longer than environment.timeout_s"):
                await hung

    with_host(play, 2, timeout_s=1)


def test_an_alarm_still_interrupts_a_tool_whose_calls_have_been_slow(with_host):
    async def play(use):
        assert await use("limited", code="subprocess.run(['sleep', '0.3']).returncode", seconds=60) == "0"
        assert await use("limited", code="subprocess.run(['sleep', '999'])", seconds=0.1) == TOO_LATE

    with_host(play, timeout_s=10)


def test_a_hung_call_that_polls_the_database_never_gets_it_back(with_host):
    async def play(use):
        with pytest.raises(EnvironmentFailed, match="took longer"):
            await use("unseen", 0, code="poll()")
        await asyncio.sleep(0.2)
        other = use("unseen", 1, code="DATABASE.execute('select 7').fetchone()")
        assert await asyncio.wait_for(other, 20) == "(7,)"

    with_host(play, 2, timeout_s=1)


def test_only_a_real_refusal_of_the_thread_is_kept_from_the_model(with_host):
    async def play(use):
        assert await use("unseen", code="refuse()") == str({"error": "message 7 is in a different thread"})
        with pytest.raises(EnvironmentFailed, match="unseen needs the main thread"):
            await use("unseen", code="OWN_CLASS.execute('select 1')")

    with_host(play)


def test_any_other_need_fails_the_group_with_a_remedy_that_works(with_host):
    async def play(use):
        with pytest.raises(EnvironmentFailed, match=r"insistent needs the main thread.*`main_thread = True`"):
            await use("insistent")
        assert await use("marked") == "SIG_DFL"

    with_host(play)


ASYNC_ALARM = '''
import signal

async def total() -> str:
    """Add up."""
    signal.signal(signal.SIGALRM, print)

TOOLS = [total]

def score(response):
    return 1
'''


def test_a_dry_run_refuses_a_tool_that_fails_for_want_of_the_main_thread(tmp_path):
    job_with(tmp_path, ASYNC_ALARM)
    with pytest.raises(InputError, match="total needs the main thread"):
        dry_run(tmp_path / "job.toml", None, [])


INSISTENT = """
import signal, sqlite3

class Env:
    main_thread = True

    def __init__(self):
        self.database = sqlite3.connect(":memory:")

    def reset(self, row):
        signal.signal(signal.SIGUSR2, print)

    def step(self, text):
        return "", self.database.execute("select 3").fetchone()[0], True
"""


def test_a_whole_environment_can_insist_on_the_main_thread(tmp_path):
    played = rehearse(job_with(tmp_path, INSISTENT), lambda trial, dataset: trial.score_reply(dataset, 0, "go"))
    assert played["reward"] == 3
