"""Masking credentials in URLs and `pipe:` commands."""

import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dtrain.config.redaction import redact

# Each text, and what may be shown of it.
WITH_CREDENTIALS = {
    "https://me:hunter2@host/a.tar": "https://***@host/a.tar",
    "https://me:hun@ter2@host/a.tar is denied": "https://***@host/a.tar is denied",
    "https://host/a-{0..3}.tar?X-Amz-Signature=hunter2&b=c: cannot": "https://host/a-{0..3}.tar?***: cannot",
    "https://host/a.tar?sig=hunter2::https://host/b.tar": "https://host/a.tar?***::https://host/b.tar",
}


@pytest.mark.parametrize(("text", "shown"), WITH_CREDENTIALS.items())
def test_credentials_go_and_the_location_stays(text, shown):
    assert redact(text) == shown


@pytest.mark.parametrize("shown", WITH_CREDENTIALS.values())
def test_redacting_again_changes_nothing(shown):
    assert redact(shown) == shown


@pytest.mark.parametrize(
    "text", ["hf://datasets/timm/x@main/a.tar", "/data/a?b=c.tar", "s3://b/a.tar. Did you mean x?", "Broken pipe: 32"]
)
def test_other_text_is_left_alone(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    ("command", "outline"),
    [
        ("curl -H 'Authorization: Bearer hunter2' https://me:hunter2@host/a.tar", "curl@host"),
        ("SSHPASS='hunter2 hunter2' /usr/bin/sshpass -e ssh box cat a.tar", "sshpass"),
        ("KEY=$(echo hunter2 x) fetch a.tar", ""),
        ("fetch 'hunter2\nhunter2", ""),
    ],
)
def test_of_a_command_only_the_program_the_host_and_a_digest_are_left(command, outline):
    shown = redact(f"--data=pipe:{command}")
    assert re.fullmatch(rf"--data=pipe:{outline}\*\*\*[0-9a-f]{{8}}", shown)
    assert redact(f"Cannot read {shown}: it failed.") == f"Cannot read {shown}: it failed."
    assert shown != redact(f"--data=pipe:{command} b.tar")


@given(st.text(), st.text(), st.sampled_from(["A={} cat a.tar", "fetch -p {} a.tar", "cat a.tar | gpg --key={}"]))
def test_no_argument_or_variable_of_a_command_is_left(before, after, form):
    assert "hunter2" not in redact("pipe:" + form.format(shlex.quote(f"{before}hunter2{after}")))
