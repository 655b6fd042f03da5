"""Which readings a resume repeats: those that become a name or a seed, and no timer, signature or secret."""

import datetime
import os
import secrets
import socket
import sys
import textwrap
import time
import uuid
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import pytest

from rewriter.determinism.readings import sources
from rewriter.determinism.readings.places import Places, Treatment
from rewriter.patching.patcher import Patcher
from rewriter.script.project import Project

LIBRARIES = "np torch lib requests hmac hashlib json logger Path SummaryWriter parser args cfg makedirs open random"


def places(folder, code, **modules):
    """Run the code with stand-ins for all libraries, and return the place of each reading that it takes."""
    script = folder / "train.py"
    script.write_text(textwrap.dedent(code))
    for name, text in modules.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
    known, found, busy = Places(Project(folder, str(script))), [], []

    def take(source, value, frame):
        busy.append(True)
        found.append(known.find(source, frame))
        busy.pop()
        return value

    real = {**vars(datetime), "time": time, "os": os, "uuid": uuid, "secrets": secrets, "socket": socket}
    scope = vars(sys.modules.setdefault("script", ModuleType("script")))
    scope |= {name: MagicMock() for name in LIBRARIES.split()} | real
    scope |= {"__name__": "script", "__file__": str(script)}
    patcher = Patcher()
    sources.install(SimpleNamespace(patcher=patcher, on_import=patcher.on_import), lambda: not busy, take)
    try:
        exec(compile(script.read_text(), str(script), "exec"), scope)
    finally:
        patcher.undo()
        del sys.modules["script"]
    return [place for place in found if place]


REPEATED = [
    "offset = time.time() % 1",
    "args.seed = time.time_ns()",
    "seed = secrets.randbits(32); lib.set_up(seed)",
    "np.random.seed(int(time.time()))",
    "random.seed(time.time())",
    "np.random.default_rng(time.time_ns())",
    "rank = 1; torch.manual_seed(int(time.time() * 1000) % 2**32 + rank)",
    "lib.split(random_state=int(datetime.now().timestamp()))",
    "t = time.time(); lib.Generator(lib.PCG64(int((t - int(t)) * 1e6)))",
    "seed = int(time.time()) - 1600000000; top = 2**32; assert 0 <= seed < top",
    "parser.add_argument('--seed', default=int(time.time()))",
    "parser.add_argument('-n', '--run-name', default=time.strftime('%H%M'))",
    "args.stamp = int(time.time()); makedirs(f'runs/{args.stamp}')",
    "cfg['at'] = time.time(); makedirs('runs/%d' % cfg['at'])",
    "makedirs(time.strftime('%H%M', time.localtime()))",
    "makedirs(time.strftime('%H%M', time.gmtime(time.time())))",
    "makedirs(time.ctime().replace(' ', '_'))",
    "out = Path('runs') / time.asctime()",
    "Path('runs', str(date.today()))",
    "SummaryWriter('runs/{:%H%M}'.format(datetime.today()))",
    "makedirs((datetime.now(timezone.utc) + timedelta(hours=8)).isoformat())",
    "makedirs((datetime.now() - timedelta(hours=5)).isoformat())",
    "now = datetime.now(); makedirs(f'{now.month}-{now.day}')",
    "name = 'run_'; name += time.strftime('%H'); lib.init(name=name)",
    "parts = ['a']; parts.append(time.strftime('%H')); makedirs('_'.join(parts))",
    "from time import time as now\nmakedirs(str(now()))",
    "def stamp(): return f'{time.time():.0f}', 1\nname, count = stamp()\nmakedirs(name)",
    "def save(model, at=time.time()): torch.save(model, f'model_{at}.pt')",
    "class Run:\n def __init__(self, at): self.at = at\n def save(self): open(f'{self.at}.log')\nRun(time.time())",
    "import dataclasses as d\n@d.dataclass\nclass C:\n"
    " at: float = d.field(default_factory=time.time)\nmakedirs(str(C().at))",
    "t = time.time(); makedirs(str(t)); t = 5; print(7 - t)",
    "stamp = int(time.time()); makedirs(str(stamp)); end = 7; print(end - stamp)",
    "makedirs(hashlib.md5(str(time.time()).encode()).hexdigest()[:8])",
    "class A:\n def __init__(self, at): open(str(at))\nclass B(A): pass\n"
    "class C(B):\n def __init__(self, at): super().__init__(at)\nC(time.time())",
    "lib.init(id=uuid.uuid4().hex[:8])",
    "makedirs(f'runs/{uuid.uuid1()}')",
    "token = secrets.token_hex(4); os.path.join('runs', token)",
    "np.random.default_rng(secrets.randbits(128))",
    "np.random.seed(int.from_bytes(os.urandom(4), 'little'))",
    "makedirs(f'runs/{os.getpid()}')",
    "torch.save(1, f'model_{os.getpid()}.pt')",
    "np.random.seed(os.getpid())",
    "host = socket.gethostname(); print(host); lib.Trainer(output_dir=host)",
    "makedirs(os.uname().nodename)",
]
TRUE = [
    "start = time.time(); end = 7; took = end - start; makedirs(f'runs/{took}')",
    "start = int(time.time()); end = 7; lib.log(str(start)); took = end - start",
    "deadline = time.time() + 3600; lib.fit(until=deadline)",
    "lib.Budget(start=time.time())",
    "expires = int(time.time()) + 60; lib.url(expires)",
    "cfg.expiry = (datetime.now() + timedelta(hours=1)).isoformat()",
    "cfg.at = time.ctime(); end = datetime.max; took = end - datetime.strptime(cfg.at, '%c')",
    "waiting = datetime.now().hour < 22",
    "print(f'started {datetime.now():%H:%M} in', os.getcwd())",
    "def log(text):\n at = time.strftime('%H:%M')\n logger.info(f'{at} {text}')\nlog('hello')",
    "at = str(int(time.time())); hmac.new(b'k', at.encode()); lib.note(at)",
    "day = time.strftime('%Y%m%d'); scope = f'{day}/s3/request'; hmac.new(b'k', scope.encode())",
    "body = {'at': time.ctime()}; requests.post('u', data=json.dumps(body))",
    "def train_seed(start): return lib.now() - start\ntrain_seed(time.time())",
    "api_key = str(uuid.uuid4()); lib.serve(api_key)",
    "lib.join_group(init_method=f'file:///tmp/{uuid.uuid4()}')",
    "lib.Cipher(os.urandom(32))",
    "cfg.login = secrets.token_urlsafe(); lib.serve(cfg.login)",
    "word = secrets.token_hex(4); open('word.txt', 'w').write(word)",
    "lib.kill(os.getpid(), 9)",
    "open(f'/proc/{os.getpid()}/status')",
    "open('pid.txt', 'w').write(str(os.getpid()))",
    "lib.connect(f'tcp://{socket.gethostname()}:1')",
    "lib.environ['MASTER_ADDR'] = socket.gethostname()",
]
BOTH = [
    "start = time.time(); makedirs(str(start)); end = 7; took = end - start; json.dump({'start': start})",
    "start = time.time(); makedirs(str(int(start))); end = 7; took = end - start",
    "start = datetime.now(); makedirs(f'{start:%H}'); lib.fit(until=start + timedelta(hours=1))",
    "start = time.time_ns(); np.random.seed(start % 99); end = 7; late = end > start + 10**9",
    "class T:\n def __init__(self): self.at = time.time()\n def a(self): open(str(self.at))\n"
    " def b(self, now): return now - self.at\nT()",
]
CONFLICT = [
    "start = time.time(); makedirs(str(start)); end = 7; took = end - start; lib.yaml.dump({'start': start})",
    "start = int(time.time()); makedirs(str(start)); end = 7; took = end - start",
    "cfg.start = time.time(); makedirs(str(cfg.start)); end = 7; took = end - cfg.start",
    "pid = os.getpid(); makedirs(f'runs/{pid}'); lib.kill(pid, 9)",
    "pid = os.getpid(); open(f'{pid}.lock', 'w').write(str(pid))",
    "host = socket.gethostname(); makedirs(host); lib.connect(f'tcp://{host}:1')",
]


@pytest.mark.parametrize(
    ("code", "wanted"), [(code, name) for name in ("REPEATED", "TRUE", "BOTH", "CONFLICT") for code in globals()[name]]
)
def test_a_reading_is_treated_by_what_it_becomes(tmp_path, code, wanted):
    assert places(tmp_path, code)[-1].treatment is Treatment[wanted]


def test_one_helper_serves_a_seed_and_a_timer(tmp_path):
    code = "def now(): return int(time.time())\nnp.random.seed(now())\nstart = now()\ntook = now() - start"
    assert [place.treatment.name for place in places(tmp_path, code)] == ["REPEATED", "TRUE", "TRUE"]


def test_a_use_counts_in_a_module_that_is_yet_to_be_imported(tmp_path):
    code = "start = time.time()\nmakedirs(str(start))\ndef main():\n from engine import train\n train(1, start)"
    engine = "def train(model, began):\n return time.time() - began"
    assert places(tmp_path, code, engine=engine)[0].treatment is Treatment.BOTH


def test_a_place_keeps_its_name_when_lines_move_and_prints_change(tmp_path):
    code = "def stamp(): return time.strftime('%H')\n{}\nmakedirs(stamp())\nmakedirs(stamp())"
    first, second = (place.key for place in places(tmp_path, code.format("")))
    edited = [place.key for place in places(tmp_path, code.format("\n# Hello.\nprint('at', stamp())"))]
    assert first != second and edited[1:] == [first, second]


def test_a_library_takes_readings_for_its_own_ends(tmp_path):
    code = "import logging, email.utils\nmakedirs(email.utils.formatdate())\nlogging.makeLogRecord({})"
    assert places(tmp_path, code) == []


def test_the_intercepted_functions_behave_as_before(tmp_path):
    code = """
        import logging, pickle, copy
        class Utc(logging.Formatter):
            converter = time.gmtime
        assert Utc().formatTime(logging.makeLogRecord({"created": 0}), "%Y") == "1970"
        class Mine(datetime): pass
        assert type(Mine.now()) is type(Mine.today()) is Mine and type(date.today()) is date
        assert type(datetime.now()) is type(datetime.today()) is datetime
        assert datetime.now(tz=timezone.utc).tzinfo is timezone.utc
        for function in (time.time, time.strftime, os.getpid, os.urandom, uuid.uuid4, datetime.now):
            assert pickle.loads(pickle.dumps(function)) == copy.deepcopy(function) == function
        assert time.strftime("%Y", time.gmtime(0)) == "1970"
    """
    assert places(tmp_path, code)
    assert type(vars(datetime.datetime)["now"]).__name__ == "classmethod_descriptor"
