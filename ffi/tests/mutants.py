"""Shows that the native tests can fail: breaks a copy of the core one way at a time, and expects a test to see it.

The copy is built with ThreadSanitizer, since nothing else shows a missing order on x86.
"""

import dataclasses
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Mutant:
    name: str
    file: str
    right: str
    wrong: str
    test: str


MUTANTS = (
    Mutant(
        "publish a swap before its copy ends",
        "pool/swapper.cc",
        "if (!swap->over()) {",
        "if (false) {",
        "a_swap_is_not_published_before",
    ),
    Mutant(
        "reuse a slot that a captured call holds",
        "pool/swapper.cc",
        "if (turn % 2 && ",
        "if (false && ",
        "a_slot_is_not_reused",
    ),
    Mutant(
        "reuse a slot that a hosted call holds",
        "pool/swapper.cc",
        "ledger_.has_readers_before(oldest.epoch)",
        "false",
        "a_slot_is_not_reused",
    ),
    Mutant(
        "reuse a record that crosses PCIe ahead of its call",
        "pool/uploader.cc",
        "places.extend_to(staging.ahead.back().arrived);",
        "places.extend_to(nullptr);",
        "a_record_is_not_reused_while_it_crosses",
    ),
    Mutant(
        "reply from a mailbox with no ordering",
        "workers/workers.cc",
        "atomic::store(view_.board->mailbox[index].reply, reply)",
        "__atomic_store_n(&view_.board->mailbox[index].reply, reply, __ATOMIC_RELAXED)",
        "mailboxes_answer",
    ),
    Mutant(
        "post to a mailbox with no ordering",
        "protocol/captured.h",
        "atomic::store(view.board->request[ticket.lane], ticket.number)",
        "__atomic_store_n(&view.board->request[ticket.lane], ticket.number, __ATOMIC_RELAXED)",
        "mailboxes_answer",
    ),
    Mutant(
        "take a reply without checking its ticket",
        "protocol/captured.h",
        "if (uint32_t(reply) == ticket)",
        "if (reply)",
        "a_reply_to_an_earlier_ticket",
    ),
    Mutant(
        "reuse a record that a late worker reads",
        "pool/swapper.cc",
        "!is_answered(board, lane)",
        "false",
        "late_workers_keep",
    ),
    Mutant(
        "post to a mailbox that late workers have",
        "protocol/captured.h",
        "(!overdue || ",
        "(true || ",
        "late_workers_keep",
    ),
    Mutant(
        "compute an expert before its read ends",
        "workers/mail_work.cc",
        " || !own.hold->over",
        "",
        "a_call_on_slots_and_ram",
    ),
    Mutant(
        "answer a call whose read has failed",
        "workers/mail_work.cc",
        "!own.hold->failure.empty()",
        "false",
        "a_short_read",
    ),
    Mutant(
        "reuse a record as soon as it leaves the map",
        "store/ram_tier.cc",
        "unmapped.push_back(std::move(record(expert)));",
        "record(expert) = nullptr;",
        "a_record_that_left_the_map",
    ),
    Mutant(
        "read into a record that is being uploaded",
        "store/disk_store.cc",
        "if (hold_) store_.hold_until",
        "if (false) store_.hold_until",
        "a_record_is_not_reused_while_it_is_uploaded",
    ),
    Mutant(
        "let copies hold the records that the workers need",
        "store/record_cache.cc",
        "std::min(passing / kFewestPassing, kMostForWorkers)",
        "0",
        "the_workers_always_have",
    ),
)


def passes(ffi: Path, test: str) -> bool:
    """Raises if the copy does not build, which would otherwise count as a catch."""
    make = ["make", "-s", "-C", ffi / "tests", "SANITIZE=thread", f"BUILD_DIR={ffi.parent / 'build'}"]
    subprocess.run(
        [*make, f"-j{os.environ.get('JOBS', os.cpu_count())}", "build"], check=True, stdout=subprocess.DEVNULL
    )
    return subprocess.run([*make, f"ONLY={test}"], capture_output=True).returncode == 0


def main() -> int:
    survivors = 0
    with tempfile.TemporaryDirectory() as folder:
        ffi = shutil.copytree(Path(__file__).resolve().parents[1], Path(folder, "ffi"))
        for mutant in MUTANTS:
            if (ffi / mutant.file).read_text().count(mutant.right) != 1:
                sys.exit(f"{mutant.file} does not hold {mutant.right!r} exactly once; update {__file__}")
            if not passes(ffi, mutant.test):
                sys.exit(f"{mutant.test} is missing, or fails on the unbroken core")
        for mutant in MUTANTS:
            path = ffi / mutant.file
            source = path.read_text()
            path.write_text(source.replace(mutant.right, mutant.wrong))
            survived = passes(ffi, mutant.test)
            path.write_text(source)
            survivors += survived
            print(f"{'SURVIVED' if survived else 'caught'}: {mutant.name}", flush=True)
    print(f"{len(MUTANTS) - survivors} passed, {survivors} failed")
    return bool(survivors)


if __name__ == "__main__":
    sys.exit(main())
