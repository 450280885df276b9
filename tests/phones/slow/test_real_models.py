import pytest

from benchmarks.phone_models import MODELS
from leantensor.torch import audit_export
from tests.phones.slow.test_phones import VENDORS, assert_clean


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize("name", MODELS)
def test_real_models_are_clean(name, vendor, tmp_path):
    file, built = tmp_path / f"model{VENDORS[vendor]}", MODELS[name]()
    assert_clean(audit_export(*built, backend=f"{vendor}:xnnpack=on", f=file))
    if vendor == "litert":
        assert_clean(audit_export(*built, file))
