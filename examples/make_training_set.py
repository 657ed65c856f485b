"""Write the small set that the manual's examples read into the current folder. It needs Pillow."""

import io

from PIL import Image

import aioloader as al

SCHEMA = {"image": {"type": "bytes"}, "label": {"type": "int32"}, "id": {"type": "int32"}}

with al.MindRecordWriter("train.mindrecord", SCHEMA, shards=2) as writer:
    for row in range(64):
        Image.new("RGB", (32, 32), (row, 0, 0)).save(image := io.BytesIO(), "JPEG")
        writer.write({"image": image.getvalue(), "label": row % 10, "id": row})
