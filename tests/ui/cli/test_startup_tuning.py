import subprocess
import sys

_PROGRAM = """
import gc, sys, weakref
from travis.ui.cli.startup_tuning import LAZY_IMPORTS_BY_MODULE, optimize_startup

optimize_startup()
import httpcore, httpx, msgspec, trio
unused_modules = {"rich", "h2.connection", "socksio", "idna", "trio._dtls", "email.parser"}
assert not unused_modules & sys.modules.keys(), unused_modules & sys.modules.keys()
assert None not in sys.modules.values()

for name in LAZY_IMPORTS_BY_MODULE:
    module = __import__(name, fromlist=["*"])
    for attribute in list(vars(module)):
        getattr(module, attribute)  # resolves a lazy import
assert httpx.URL("http://bücher.example").raw_host == b"xn--bcher-kva.example"
assert msgspec.json.schema(int) == {"type": "integer"}
assert trio.run(trio.Path("/").exists)
request = httpx.Request("POST", "http://a.test", json={})
assert httpx.Response(200, headers={"set-cookie": "a=b"}, request=request).cookies["a"] == "b"
assert httpx.main.name == "main"

live_objects = [[] for _ in range(200_000)]
class Cycle: pass
cycle = Cycle()
cycle.itself, reference = cycle, weakref.ref(cycle)
del cycle
gc.collect()
assert reference() is None
"""


def test_tuned_process_defers_unused_modules_and_collects_garbage():
    result = subprocess.run([sys.executable, "-c", _PROGRAM], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
