"""Profiles: what they give a new run, and how their files are read, refused and replaced."""

import errno
import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from support import DATA

from jax_moe_offload.placement import POLICIES, Profile, make_policy, simulate, synthesize
from jax_moe_offload.placement.profile import MAX_BYTES

VERSION_1 = DATA / "profile-v1.json"
TEXT = VERSION_1.read_text()
SCORES = [[0.5, 0.0, 0.125], [0.25, 1.0, 1e-5]]

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("profiles") / "profile.json"


def edited(**fields):
    return json.dumps(json.loads(TEXT) | fields)


def test_a_version_1_file_still_opens():
    profile = Profile.load(VERSION_1)
    assert (profile.scores.tolist(), profile.hidden, profile.width) == (SCORES, 16, 8)
    profile.check(2, 3, 16, 8)


@pytest.mark.parametrize("saver", POLICIES)
@pytest.mark.parametrize("user", POLICIES)
def test_any_policys_profile_gives_any_other_a_warm_start(path, saver, user):
    trace, policy = synthesize(4, 64, 4, requests=1, prompt=0, decode=24), make_policy(saver)
    simulate(trace, policy, 96)
    Profile(policy.scores(), 16, 8).save(path)
    warm = simulate(trace, user, 96, scores=Profile.load(path).scores)
    assert warm.misses_per_token < 0.5 * simulate(trace, user, 96).misses_per_token


@pytest.mark.parametrize("model", [(3, 3, 16, 8), (2, 4, 16, 8), (2, 3, 32, 8), (2, 3, 16, 4)])
def test_a_profile_of_another_model_is_refused(model):
    message = r"another model, with 2 layers of 3 experts \(hidden 16, width 8\).* {} layers of {} .*{}, width {}"
    with pytest.raises(ValueError, match=message.format(*model)):
        Profile.load(VERSION_1).check(*model)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        edited(layers=2.0, version=1.0, note="mine").encode(),
    ],
    ids=["BOM", "UTF-16", "CRLF", "rewritten"],
)
def test_a_file_saved_again_by_another_program_opens(path, content):
    path.write_bytes(content)
    assert Profile.load(path).scores.tolist() == SCORES


def test_a_path_may_have_a_tilde_and_spaces(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Profile(SCORES, 16, 8).save("~/my profile.json")
    assert os.listdir(tmp_path) == ["my profile.json"]
    assert Profile.load("~/my profile.json").scores.tolist() == SCORES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[" * 100_000, "not JSON"),
        ('{"model_type": "mixtral"}', "written by save_profile"),
        ('{"format": "jax_moe_offload.profile", "version": 2}', "version 2.*upgrade"),
        (TEXT.replace('"width"', '"wide"'), 'lacks "width"'),
        (edited(hidden="16"), "hidden='16'"),
        (edited(layers=3), "not a list of 3 rows"),
        (edited(scores=[[1, 2, 3], [1, 2]]), r"layer 1 has the scores \[1, 2\]; give a list of 3 numbers"),
        (edited(scores=[[1, 2, 3], [1, "2", 3]]), "layer 1 has the scores"),
        (edited(scores=[[1, 2, 3], [1, 2, float("nan")]]), "layer 1, expert 2 has the score nan"),
    ],
    ids=lambda value: value[:24],
)
def test_a_wrong_file_is_refused_with_its_name_and_the_reason(path, content, message):
    path.write_text(content)
    with pytest.raises(ValueError, match=f"profile.json.*{message}"):
        Profile.load(path)


def test_a_half_written_file_is_refused_wherever_it_ends(path):
    for length in range(len(TEXT.rstrip())):
        path.write_text(TEXT[:length])
        with pytest.raises(ValueError, match="cut short"):
            Profile.load(path)


def test_a_file_above_the_limit_is_refused(path):
    with path.open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 32MiB"):
        Profile.load(path)


def test_a_wrong_path_is_named(tmp_path):
    profile = Profile(SCORES, 16, 8)
    with pytest.raises(FileNotFoundError, match=r"cannot read the profile .*absent"):
        Profile.load(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"absent.*folder exists"):
        profile.save(tmp_path / "absent" / "profile.json")
    for action in (Profile.load, profile.save):
        with pytest.raises(ValueError, match="not a regular file"):
            action(tmp_path)
        with pytest.raises(TypeError, match="3 is not a path"):
            action(3)


def test_a_full_disk_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = tmp_path / "profile.json"
    path.write_text(TEXT)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"profile\.json: No space left") as failure:
        Profile(np.ones((4, 4)), 16, 8).save(path)
    assert failure.value.errno == errno.ENOSPC
    assert (os.listdir(tmp_path), path.read_text()) == (["profile.json"], TEXT)


def test_saving_keeps_a_link_and_the_files_permissions(tmp_path):
    target, link = tmp_path / "target.json", tmp_path / "link.json"
    target.touch(0o600)
    link.symlink_to(target)
    Profile(SCORES, 16, 8).save(link)
    assert (link.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o600)
    assert Profile.load(target).scores.tolist() == SCORES


@settings(deadline=None, max_examples=40)
@given(arrays(float, array_shapes(min_dims=2, max_dims=2), elements=st.floats(allow_nan=False, allow_infinity=False)))
def test_any_scores_come_back_exactly(path, scores):
    Profile(scores, np.int64(16), 8).save(path)
    np.testing.assert_array_equal(Profile.load(path).scores, scores)


@settings(deadline=None, max_examples=300)
@given(
    st.builds(
        lambda name, value: edited(**{name: value}).encode(), st.sampled_from(list(json.loads(TEXT))), json_values
    )
    | st.builds(lambda value: edited(scores=[[0, 0, 0], [0, value, 0]]).encode(), json_values)
    | st.builds(
        lambda at, junk: TEXT[:at].encode() + junk + TEXT[at + 1 :].encode(),
        st.integers(0, len(TEXT)),
        st.binary(max_size=3),
    )
)
def test_any_damage_gives_a_sound_profile_or_an_error_that_names_the_file(path, content):
    path.write_bytes(content)
    try:
        profile = Profile.load(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        assert profile.scores.shape == (2, 3)
        assert np.isfinite(profile.scores).all()
