"""Writers for the formats of which no small real file can be had."""

import struct
from itertools import product

import cv2
import numpy as np
import pydicom
from pydicom.dataset import Dataset, FileMetaDataset

TILE_PX = 256


def tiles_of(image):
    padded = np.pad(image, [(0, -size % TILE_PX) for size in image.shape[:2]] + [(0, 0)], constant_values=255)
    for v, u in product(*(range(size // TILE_PX) for size in padded.shape[:2])):
        yield u, v, padded[v * TILE_PX :, u * TILE_PX :][:TILE_PX, :TILE_PX]


def write_mirax(path, image, first_tile, canvas_tiles=(40, 30)):
    """One level at 20×, with `image` far from the origin of a canvas on which nothing else was scanned."""
    folder, data, entries = path.with_suffix(""), b"", []
    folder.mkdir(parents=True)
    for u, v, tile in tiles_of(image):
        jpeg = cv2.imencode(".jpg", tile[..., ::-1])[1].tobytes()
        entries += [(v + first_tile[1]) * canvas_tiles[0] + u + first_tile[0], len(data), len(jpeg), 0]
        data += jpeg
    (folder / "Data0000.dat").write_bytes(data)
    # After the 7 bytes of the header: two roots, the level's record, an empty page, and a page of tiles.
    numbers = [15, 0, 19, 0, 27, len(entries) // 4, 0, *entries]
    (folder / "Index.dat").write_bytes(b"01.02id" + struct.pack(f"<{len(numbers)}i", *numbers))
    sections = {
        "GENERAL": f"SLIDE_ID=id SLIDE_VERSION=01.03 IMAGENUMBER_X={canvas_tiles[0]} "
        f"IMAGENUMBER_Y={canvas_tiles[1]} OBJECTIVE_MAGNIFICATION=20 CameraImageDivisionsPerSide=1",
        "HIERARCHICAL": "HIER_COUNT=1 NONHIER_COUNT=0 INDEXFILE=Index.dat HIER_0_NAME=Slide~zoom~level "
        "HIER_0_COUNT=1 HIER_0_VAL_0_SECTION=LEVEL",
        "DATAFILE": "FILE_COUNT=1 FILE_0=Data0000.dat",
        "LEVEL": "OVERLAP_X=0 OVERLAP_Y=0 MICROMETER_PER_PIXEL_X=0.5 MICROMETER_PER_PIXEL_Y=0.5 "
        "IMAGE_FORMAT=JPEG IMAGE_FILL_COLOR_BGR=16777215 DIGITIZER_WIDTH=256 DIGITIZER_HEIGHT=256 "
        "IMAGE_CONCAT_FACTOR=0",
    }
    lines = [line for name, keys in sections.items() for line in (f"[{name}]", *keys.split())]
    (folder / "Slidedat.ini").write_text("\n".join(lines).replace("~", " "))
    path.write_bytes(cv2.imencode(".jpg", image[::8, ::8])[1].tobytes())
    return path


def write_dicom(folder, image, stem="level"):
    """A series of two uncompressed levels at 20×."""
    folder.mkdir(parents=True, exist_ok=True)
    series = pydicom.uid.generate_uid()
    for factor in (1, 4):
        pixels = cv2.resize(image, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
        frames = [tile for _, _, tile in tiles_of(pixels)]
        tags, groups, measures = Dataset(), Dataset(), Dataset()
        tags.file_meta = FileMetaDataset()
        tags.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
        tags.SOPClassUID = pydicom.uid.VLWholeSlideMicroscopyImageStorage
        tags.SeriesInstanceUID, tags.PatientName = series, "Not^ToBeStored"
        tags.ImageType = ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]
        tags.DimensionOrganizationType = "TILED_FULL"
        tags.TotalPixelMatrixRows, tags.TotalPixelMatrixColumns = pixels.shape[:2]
        measures.PixelSpacing = [0.0005 * factor] * 2
        groups.PixelMeasuresSequence = [measures]
        tags.SharedFunctionalGroupsSequence = [groups]
        tags.set_pixel_data(np.stack(frames), "RGB", 8)
        tags.save_as(folder / f"{stem}-{factor}.dcm", enforce_file_format=True)
    return folder
