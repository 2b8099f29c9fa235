"""The identity verifier: check that the worlds that a task pins keep their ids."""

from travis.traaviis.refusal import Refusal
from travis.traaviis.refusal_codes import RefusalCode
from travis.traaviis.scoring.rewards import SignalState
from travis.traaviis.sessions import Verdict
from travis.traaviis.storage.canonical_json import Document
from travis.traaviis.storage.safe_paths import normalize_safe_path
from travis.traaviis.verification.shell_parser import FileReader
from travis.traaviis.wrl.compiler import compute_world_id


def verify_pinned_worlds(
    task: Document, read_file: FileReader | None, failure_state: SignalState
) -> Verdict:
    """Return the verdict for the pins of `task`.

    `read_file` reads the patched tree, or is None if there is no such tree. A missing or invalid
    world gets `failure_state`. Stored format: each "reason" is hashed into the episode id.
    """
    pins = task["identity_policy"].get("must_remain")
    if not pins or not isinstance(pins, dict):
        return Verdict("not_applicable", {})
    if read_file is None:
        return Verdict(failure_state, {"reason": "no patched tree to re-lower"})
    bindings = {}
    for label, pin in sorted(pins.items()):
        if not (isinstance(pin, dict) and pin.get("path") and pin.get("before_id")):
            return Verdict("error", {"reason": f"bad binding '{label}'"})
        if (path := normalize_safe_path(pin["path"])) is None:
            return Verdict("error", {"reason": f"unsafe path: {pin['path']}"})
        if (source := read_file(path)) is None:
            return Verdict(failure_state, {"reason": f"bound source missing: {path}"})
        try:
            after_id = compute_world_id(source)
        except Refusal as error:
            if error.code == RefusalCode.ENGINE_UNAVAILABLE:
                return Verdict("error", {"reason": f"forge down: {error}"})
            return Verdict(failure_state, {"reason": f"lower error: {error}"})
        bindings[label] = {"path": path, "before_id": pin["before_id"], "after_id": after_id}
    if changed_labels := [
        label for label, b in bindings.items() if b["before_id"] != b["after_id"]
    ]:
        return Verdict("fail", {"moved": changed_labels, "bindings": bindings})
    return Verdict("pass", {"bindings": bindings})
