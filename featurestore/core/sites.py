"""The hospital behind a TCGA barcode."""

import tomllib
from functools import cache
from importlib.resources import files

from .identity import barcode_patient


def barcode_site_code(name: str) -> str | None:
    """The two characters after `TCGA-`. They stand for a hospital and a project together."""
    patient = barcode_patient(name) or ""
    return patient[5:7] if patient.startswith("TCGA-") else None


def barcode_site(name: str) -> str | None:
    """The hospital that a TCGA id names."""
    code = barcode_site_code(name)
    return code and hospital_of(code)


def hospital_of(code: str) -> str:
    """A code that GDC's table lacks stands for itself."""
    return _hospitals().get(code.upper(), code)


@cache
def _hospitals() -> dict[str, str]:
    table = tomllib.loads(files(__package__).joinpath("tcga_sites.toml").read_text("utf-8"))
    return {code: hospital for hospital, codes in table.items() for code in codes.split()}
