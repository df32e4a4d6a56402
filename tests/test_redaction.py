"""Masking credentials in URLs and `pipe:` commands."""

import pytest

from dtrain.config.redaction import redact

# Each text, and what may be shown of it.
WITH_CREDENTIALS = {
    "https://me:hunter2@host/a.tar": "https://***@host/a.tar",
    "https://me:hun@ter2@host/a.tar is denied": "https://***@host/a.tar is denied",
    "https://host/a-{0..3}.tar?X-Amz-Signature=hunter2&b=c: cannot": "https://host/a-{0..3}.tar?***: cannot",
    "https://host/a.tar?sig=hunter2::https://host/b.tar": "https://host/a.tar?***::https://host/b.tar",
    "pipe:curl -H 'Authorization: Bearer hunter2' https://host/a.tar": (
        "pipe:curl -H 'Authorization: Bearer ***' https://host/a.tar"
    ),
    "pipe:curl -u me:hunter2 https://host/a.tar": "pipe:curl -u *** https://host/a.tar",
    "pipe:wget --password=hunter2 -O- host/a.tar": "pipe:wget --password=*** -O- host/a.tar",
    "pipe:HF_TOKEN=hunter2 fetch host/a.tar": "pipe:HF_TOKEN=*** fetch host/a.tar",
    "pipe:AWS_SECRET_ACCESS_KEY=hunter2 aws s3 cp s3://host/a.tar -": (
        "pipe:AWS_SECRET_ACCESS_KEY=*** aws s3 cp s3://host/a.tar -"
    ),
}


@pytest.mark.parametrize(("text", "shown"), WITH_CREDENTIALS.items())
def test_credentials_go_and_the_location_stays(text, shown):
    assert redact(text) == shown


@pytest.mark.parametrize("shown", WITH_CREDENTIALS.values())
def test_redacting_again_changes_nothing(shown):
    assert redact(shown) == shown


@pytest.mark.parametrize(
    "text", ["hf://datasets/timm/x@main/a.tar", "/data/a?b=c.tar", "s3://b/a.tar. Did you mean x?"]
)
def test_other_text_is_left_alone(text):
    assert redact(text) == text
