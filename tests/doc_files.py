"""Small stand-ins for every file that the manual's commands name."""

import hashlib
import json
import shutil

import openpyxl
import PIL.Image

from featurestore import draw_tissue, open_store, write_slide
from featurestore.interop import export_features
from helpers import write_rows

PATIENTS = [f"TCGA-{'ABCDEF'[number % 6] * 2}-{number:04}" for number in range(12)]
SLIDES = [f"{patient}-01Z-00-DX1.UUID" for patient in PATIENTS]
OWN_ENCODER = """from torch import nn

def build():
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
"""


def write_slides(folder):
    manifest = ["id\tfilename\tmd5\tsize\tstate"]
    for number, slide in enumerate(SLIDES):
        path = write_slide(folder / f"tcga-brca/{number}/{slide}.svs", draw_tissue(800, 720, number), 0.25)
        manifest.append(
            f"{number}\t{path.name}\t{hashlib.md5(path.read_bytes()).hexdigest()}\t{path.stat().st_size}\t"
        )
        (lung := folder / f"tcga-{('luad', 'lusc')[number % 2]}").mkdir(exist_ok=True)
        shutil.copy(path, lung)
    (folder / "gdc_manifest.txt").write_text("\n".join(manifest))
    for number, name in enumerate(["new-slide", "scans/2019/1", "scans/2020/1"]):
        write_slide(folder / f"{name}.svs", draw_tissue(800, 720, 99 + number))
    demo = [(f"demo-{number:02}", ("normal", "tumour")[number % 2]) for number in range(4)]
    for number, (slide, _) in enumerate(demo):
        write_slide(folder / f"fs-demo/slides/{slide}.svs", draw_tissue(2304, 1792, number))
    write_rows(folder / "fs-demo/labels.csv", ("slide", "diagnosis"), *demo)
    PIL.Image.fromarray(draw_tissue(256, 256, 0)).save(folder / "patch.png")
    corners = [[0, 0], [600, 0], [600, 600], [0, 0]]
    for name in ("masks", "tumour", "outlines"):
        (folder / name).mkdir()
        (folder / name / f"{SLIDES[0]}.geojson").write_text(
            json.dumps({"type": "Polygon", "coordinates": [corners]})
        )
    points = "".join(f'<Coordinate X="{x}" Y="{y}"/>' for x, y in corners)
    (folder / "outlines/second.xml").write_text(f"<Annotation>{points}</Annotation>")
    (folder / "my_models.py").write_text(OWN_ENCODER)


def write_tables(folder):
    def workbook(name, rows):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(folder / name)

    cohort = [("patient", "subtype", "oncotree_code", "months", "survival_months", "dead", "censorship")]
    cohort += [
        (p, *[("ductal", "lobular")[n % 2]] * 2, n + 1, n + 1, int(n > 1), int(n < 2))
        for n, p in enumerate(PATIENTS)
    ]
    write_rows(folder / "cohort.csv", *cohort)
    workbook("cohort.xlsx", cohort)
    shutil.make_archive(folder / "tcga-kidney/labels.csv", "zip", folder, "cohort.csv")
    gdc = ["case_submitter_id\tvital_status\tdays_to_death\tdays_to_last_follow_up\tprimary_diagnosis"]
    gdc += [
        f"{patient}\tDead\t{10 + n}\t'--\tInfiltrating duct carcinoma" for n, patient in enumerate(PATIENTS)
    ]
    for name in ("clinical.tsv", "theirs.csv"):
        (folder / name).write_text("\n".join(gdc))
    cdr = [(p, ("BRCA", "LUAD")[n % 2], 1, n, 1, n) for n, p in enumerate(PATIENTS)]
    workbook(
        "TCGA-CDR-SupplementalTableS1.xlsx",
        [("bcr_patient_barcode", "type", "OS", "OS.time", "PFI", "PFI.time"), *cdr],
    )
    for splits in ("splits/tcga_brca", "tcga-kidney/splits-survival-kirc"):
        (folder / splits).mkdir(parents=True)
        write_rows(
            folder / splits / "splits_0.csv",
            ("train", "val"),
            *zip(PATIENTS[::2], PATIENTS[1::2], strict=True),
        )


def write_other_tools_files(folder):
    store = open_store(folder / "fs-store")
    for name, file_format in (("trident_job", "trident"), ("features", "clam")):
        export_features(store, folder / name, file_format, magnifications=[20], verbose=False)
    shutil.copytree(folder / "features/pt_files", folder / "tcga-kidney/pt_files")
    for copy in ("other-hospital", "shared/brca"):
        shutil.copytree(folder / "fs-store", folder / copy)
