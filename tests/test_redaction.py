import pytest

from dtrain.config.redaction import redact


@pytest.mark.parametrize(
    "text",
    [
        "https://me:hunter2@host/a.tar",
        "https://me:hun@ter2@host/a.tar is denied",
        "https://host/a-{0..3}.tar?X-Amz-Signature=hunter2&b=c: cannot",
        "pipe:curl -H 'Authorization: Bearer hunter2' https://host/a.tar",
        "pipe:curl -u me:hunter2 https://host/a.tar",
        "pipe:wget --password=hunter2 -O- host/a.tar",
        "pipe:AWS_SECRET_ACCESS_KEY=hunter2 aws s3 cp s3://host/a.tar -",
    ],
)
def test_credentials_go_and_the_location_stays(text):
    assert "ter2" not in redact(text)
    assert "host/a" in redact(text)
    assert redact(redact(text)) == redact(text)


@pytest.mark.parametrize(
    "text", ["hf://datasets/timm/x@main/a.tar", "/data/a?b=c.tar", "s3://b/a.tar. Did you mean x?"]
)
def test_other_text_is_left_alone(text):
    assert redact(text) == text
