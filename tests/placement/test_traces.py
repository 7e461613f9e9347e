"""Traces: their files, the recorder and the generator."""

import io
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, scalar_dtypes
from support import DATA

from jax_moe_offload.placement import Trace, TraceRecorder, Usage, simulate, simulate_belady, synthesize
from jax_moe_offload.placement import trace as trace_module

VERSION_1 = DATA / "trace-v1.npz"
FIELDS = {
    "experts": [[[0, 2], [1, 0]], [[2, 1], [1, 2]], [[0, 1], [2, 0]]],
    "request": [0, 0, 1],
    "decode": [False, True, True],
    "num_experts": 3,
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("traces") / "trace.npz"


def fields_of(trace):
    return {name: np.asarray(value).tolist() for name, value in vars(trace).items() if value is not None}


def test_a_version_1_file_still_opens():
    assert fields_of(Trace.load(VERSION_1)) == FIELDS


@pytest.mark.parametrize("dtype", ["<u2", ">i4", "i8"])
def test_a_plain_numpy_archive_without_a_version_opens(path, dtype):
    np.savez(path, **FIELDS | {"experts": np.array(FIELDS["experts"], dtype, order="F"), "note": "mine"})
    trace = Trace.load(path)
    assert (fields_of(trace), trace.experts.dtype) == (FIELDS, np.uint16)


def test_a_saved_trace_has_the_given_name_and_opens_in_numpy(tmp_path):
    fields = FIELDS | {"predicted": FIELDS["experts"][::-1]}
    Trace(**fields).save(tmp_path / "no suffix")
    assert fields_of(Trace.load(tmp_path / "no suffix")) == fields
    with np.load(tmp_path / "no suffix") as archive:
        assert [archive[name].dtype for name in ("experts", "request", "decode")] == [np.uint16, np.uint16, bool]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "version 2.*upgrade"),
        ({"decode": None}, "lacks decode"),
        ({"num_experts": 2}, "experts holds 2; give values from 0 to 1"),
        ({"num_experts": [3, 3]}, "give one number"),
        ({"num_experts": 10**9}, "num_experts=1000000000"),
        ({"experts": np.full((3, 2, 2), -1)}, "experts holds -1"),
        ({"experts": np.zeros((3, 2), int)}, r"shape \(3, 2\); give \[tokens, layers, top_k\]"),
        ({"experts": np.zeros((3, 2, 2))}, "float64"),
        ({"experts": np.zeros((3, 2, 2), object)}, "object values"),
        ({"experts": np.zeros((3, 17, 2), int), "num_experts": 65536}, "above the limit"),
        ({"request": [0, 0]}, r"request is int64 \(2,\); give uint16 \(3,\)"),
        ({"predicted": np.full((3, 2, 2), 3)}, "predicted holds 3"),
    ],
)
def test_a_wrong_file_is_refused_with_its_name_and_the_reason(path, changes, message):
    np.savez(path, **{name: value for name, value in (FIELDS | changes).items() if value is not None})
    with pytest.raises(ValueError, match=f"trace.npz.*{message}"):
        Trace.load(path)


def test_a_header_that_claims_terabytes_allocates_nothing(path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<u2", "fortran_order": False, "shape": (10**12, 2, 2)})
    np.savez(path, **{name: value for name, value in FIELDS.items() if name != "experts"})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("experts.npy", header.getvalue())
    with pytest.raises(ValueError, match=r"does not hold the \(1000000000000, 2, 2\) values"):
        Trace.load(path)


@pytest.mark.parametrize(("save", "message"), [(np.savez, "limit of 4KiB"), (np.savez_compressed, "4KiB at most")])
def test_a_trace_above_the_limit_is_refused_packed_or_not(path, monkeypatch, save, message):
    monkeypatch.setattr(trace_module, "MAX_BYTES", 4096)
    save(path, **FIELDS | {"experts": np.zeros((3, 1000, 2), int)})
    with pytest.raises(ValueError, match=message):
        Trace.load(path)


@settings(deadline=None, max_examples=300)
@given(at=st.integers(0, VERSION_1.stat().st_size), junk=st.binary(max_size=4), cut=st.booleans())
def test_any_damage_gives_the_same_trace_or_an_error_that_names_the_file(path, at, junk, cut):
    content = VERSION_1.read_bytes()
    path.write_bytes(content[:at] + junk + (b"" if cut else content[at + len(junk) :]))
    try:
        assert fields_of(Trace.load(path)) == FIELDS
    except ValueError as error:
        assert str(path) in str(error)


@settings(deadline=None, max_examples=200)
@given(
    name=st.sampled_from([*FIELDS, "predicted", "version"]),
    value=arrays(scalar_dtypes(), array_shapes(min_dims=0, min_side=0, max_side=3))
    | arrays(np.int8, st.sampled_from([(), (3,), (3, 1, 2), (3, 2, 2)]), elements=st.integers(-1, 3)),
)
def test_any_array_gives_a_trace_that_replays_or_an_error_that_names_the_file(path, name, value):
    np.savez(path, **FIELDS | {name: value})
    try:
        trace = Trace.load(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        assert simulate(trace, "static", 0).misses.sum() == trace.experts.size


def split_after_first_call(usage):
    cut = usage.call.searchsorted(1)
    first = Usage(usage.call_layer[:1], usage.call_tokens[:1], *(field[:cut] for field in usage[2:]))
    rest = Usage(
        usage.call_layer[1:], usage.call_tokens[1:], usage.call[cut:] - 1, *(field[cut:] for field in usage[3:])
    )
    return first, rest


def test_the_recorder_rebuilds_a_trace_from_chunked_prompts_and_parts_of_tokens(path):
    trace, recorder = synthesize(3, 16, 4, requests=2, prompt=5, decode=2), TraceRecorder(3, 16)
    recorder(trace.usage(0, 3))  # A warm-up.
    for first in (0, 7):
        recorder.begin_request(5)
        for start, stop in ((0, 4), (4, 5), (5, 6), (6, 7)):
            for usage in split_after_first_call(trace.usage(first + start, first + stop)):
                recorder(usage)
    recorder.save(path)
    assert fields_of(Trace.load(path)) == fields_of(trace)


def test_the_recorder_refuses_what_would_be_a_wrong_trace():
    usage, recorder = Trace(**FIELDS).usage(0, 1), TraceRecorder(2, 3)
    with pytest.raises(ValueError, match="no tokens; call begin_request"):
        recorder.trace()
    recorder.begin_request(0)
    first, rest = split_after_first_call(usage)
    recorder(first)
    with pytest.raises(ValueError, match="layer 0 has reported 1 tokens and layer 1 0"):
        recorder.trace()
    recorder(Usage(*rest[:2], *(field[:1] for field in rest[2:])))
    with pytest.raises(ValueError, match="same top_k"):
        recorder.trace()


def test_the_generator_follows_its_arguments_and_its_seed():
    trace, again, other = (synthesize(2, 8, 3, requests=2, prompt=1, decode=2, seed=seed) for seed in (1, 1, 2))
    assert (trace.request.tolist(), trace.decode.tolist()) == ([0, 0, 0, 1, 1, 1], [False, True, True] * 2)
    assert trace.experts.shape == (6, 2, 3)
    assert np.diff(np.sort(trace.experts)).all()
    assert fields_of(trace) == fields_of(again) != fields_of(other)
    with pytest.raises(ValueError, match=r"top_k=9.*from 1 to 8"):
        synthesize(2, 8, 9)


def test_the_generator_has_the_published_statistics_of_a_trained_model():
    trace = synthesize(40, 256, 8, requests=1, prompt=0, decode=1024)
    uses = np.bincount(trace.usage(0, 1024).expert, minlength=10240)
    reused = (trace.experts[1:, :, :, None] == trace.experts[:-1, :, None, :]).any(axis=-1)
    assert 0.66 <= np.mean(uses > 0) <= 0.85
    assert 0.45 <= np.sort(uses)[-1024:].sum() / uses.sum() <= 0.51
    assert 0.36 <= reused.mean() <= 0.42
    assert 0.89 <= 1 - simulate(trace, "lru", 3976).misses_per_token / 320 <= 0.95
    assert 0.945 <= 1 - simulate_belady(trace, 3976).misses_per_token / 320 <= 0.973


def test_flat_routing_has_the_lru_hits_that_are_published_for_flash_next():
    """As published: 300 tokens from cold, with a cache for each layer. Layers are independent, so 12 stand for 48."""
    published = {93: 0.435, 186: 0.62, 279: 0.72, 372: 0.789, 512: 0.85}  # by the slots of a layer
    trace, depths = synthesize(12, 512, 10, requests=1, prompt=0, decode=300, flat=True), []
    for layer in trace.experts.swapaxes(0, 1):
        latest_first = []
        for expert in layer.ravel().tolist():
            if expert in latest_first:
                depths.append(latest_first.index(expert))
                del latest_first[depths[-1]]
            latest_first.insert(0, expert)
    hits = {slots: np.sum(np.array(depths) < slots) / trace.experts.size for slots in published}
    assert hits == pytest.approx(published, abs=0.02)
