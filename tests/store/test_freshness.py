from dataclasses import replace

import pytest

from featurestore import SlideRecord
from featurestore.core.freshness import Action, Offer, next_action
from featurestore.core.schema import LOST_RECORD

FILE = {"path": "/a.svs", "size_bytes": 10, "modified_ns": 1}
STORED = SlideRecord(
    slide="a", feature_set="s", status="done", magnifications=[20], mpp=0.5, mpp_source="header", **FILE
)
OFFER = Offer(magnifications=[20], **FILE)
SAME, OTHER = {"is_same_content": True}, {"is_same_content": False}
MASKED, SCALED = {"user_masks": "mask:m region:r"}, {"mpp_source": "user"}


@pytest.mark.parametrize(
    ("stored", "offered", "action"),
    [
        ({}, {}, "KEEP"),
        (None, {}, "MAKE"),
        ({"status": "failed"}, {}, "MAKE"),
        ({"reason": LOST_RECORD}, {}, "MAKE"),
        ({"status": "empty", "magnifications": []}, {}, "KEEP"),
        ({}, {"modified_ns": 2}, "CHECK"),
        ({}, {"size_bytes": 11}, "CHECK"),
        ({}, {"path": "/b/a.svs"}, "CHECK"),
        ({}, {"size_bytes": 11, **SAME}, "AMEND"),
        ({}, {"path": "/b/a.svs", **SAME}, "AMEND"),
        ({}, {"patient": "P"}, "AMEND"),
        ({"patient": "P"}, {}, "KEEP"),
        ({}, OTHER, "MAKE"),
        ({}, {"path": "/b/a.svs", **OTHER}, "REFUSE"),
        ({"path": None}, {"path": None, **OTHER}, "REFUSE"),
        ({"status": "empty"}, {"path": "/b/a.svs", **OTHER}, "MAKE"),
        ({}, {"magnifications": [10, 20]}, "EXTEND"),
        ({"absent_magnifications": [40]}, {"magnifications": [40]}, "KEEP"),
        ({"lost_patches": [[10, 0, 0]]}, {"magnifications": [10]}, "KEEP"),
        ({}, {"mpp": 0.5}, "KEEP"),
        ({}, {"mpp": 0.25, "magnifications": [10]}, "MAKE"),
        ({}, {"fallback_mpp": 0.25}, "KEEP"),
        (SCALED, {"fallback_mpp": 0.25}, "MAKE"),
        (SCALED, {"mpp": 0.5, "fallback_mpp": 0.25}, "KEEP"),
        (SCALED, {}, "MAKE"),
        (MASKED, {}, "KEEP"),
        (MASKED, {"masks": {"region": "r"}}, "KEEP"),
        (MASKED, {"masks": {"mask": "new"}}, "MAKE"),
        (MASKED, {"masks": {"mask": None}}, "MAKE"),
        ({}, {"masks": {"mask": None}}, "KEEP"),
        ({"status": "empty"}, {"masks": {"mask": "m"}}, "MAKE"),
        ({"tissue_rule": "an earlier one"}, {}, "KEEP"),
    ],
)
def test_what_becomes_of_a_stored_slide(stored, offered, action):
    record = None if stored is None else replace(STORED, **stored)
    assert next_action(record, replace(OFFER, **offered)) is Action[action]
