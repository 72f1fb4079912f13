import pytest

from loops.runtime.secrets import masked


@pytest.mark.parametrize(
    "value",
    [
        {"wandb_api_key": "hunter2"},
        {"storage": {"AWS_SECRET_ACCESS_KEY": "hunter2"}},
        {"accessToken": "hunter2"},
        {"database": "postgresql://me:hunter2@db/runs"},
        {"data": ["https://example.org/a.tar?X-Amz-Signature=hunter2&x=1"]},
        {"argv": ["train.py", "--password", "hunter2"]},
        {"argv": "train.py --hf-token=hunter2"},
        {"headers": "Authorization: Bearer hunter2"},
        {"note": "use hf_" + "hunter2" * 5},
    ],
)
def test_a_secret_is_masked_by_its_name_or_its_form(value):
    assert "hunter2" not in str(masked(value))


def test_settings_that_only_sound_like_secrets_stay():
    settings = {"pad_token": "<pad>", "max_tokens": 8, "use_auth_token": True, "sort_key": "length"}
    assert masked(settings) is settings
