"""Write the small sets that the manual's examples read into the current folder. It needs Pillow."""

import io
import json
import tarfile
import wave
from pathlib import Path

import numpy as np
from PIL import Image

import aioloader as al

SCHEMA = {"image": {"type": "bytes"}, "label": {"type": "int32"}, "id": {"type": "int32"}}
CLASSES = ["cat", "dog"]
RATE = 16_000


def jpeg(size, colour):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "JPEG")
    return file.getvalue()


def write_mindrecord():
    with al.MindRecordWriter("train.mindrecord", SCHEMA, shards=2, overwrite=True) as writer:
        for row in range(64):
            writer.write({"image": jpeg((32, 32), (row, 0, 0)), "label": row % 10, "id": row})


def write_image_folder():
    for name in CLASSES:
        Path("pets", name).mkdir(parents=True, exist_ok=True)
        for number in range(32):
            Path("pets", name, f"{number}.jpg").write_bytes(jpeg((320, 240), (0, 8 * number, 0)))


def write_tar_shards():
    for label, name in enumerate(CLASSES):
        with tarfile.open(f"pets-{label}.tar", "w") as archive:
            for path in sorted(Path("pets", name).iterdir()):
                for suffix, content in {"cls": b"%d" % label, "jpg": path.read_bytes()}.items():
                    member = tarfile.TarInfo(f"{name}/{path.stem}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


def write_json_lines():
    for shard in range(2):
        with open(f"reviews-{shard}.jsonl", "w") as file:
            for row in range(50 * shard, 50 * shard + 50):
                print(json.dumps({"id": row, "text": f"Review {row}"}), file=file)


def write_corpora():
    for name in ["web", "code"]:
        Path(name).mkdir(exist_ok=True)
        for shard in range(4):
            with open(f"{name}/{shard}.jsonl", "w") as file:
                for row in range(100):
                    sentence = f"This is document {row} of shard {shard} of the {name} corpus. "
                    print(json.dumps({"text": sentence * (1 + row % 5)}), file=file)


def write_recordings():
    """Write 40 tones of one to four seconds, and a table of their transcripts."""
    Path("speech").mkdir(exist_ok=True)
    lines = ["file\ttext\n"]
    for number in range(40):
        path = f"speech/{number:02}.wav"
        seconds = np.arange(RATE + 1200 * number) / RATE
        tone = 16_000 * np.sin(2 * np.pi * 440 * seconds)
        with wave.open(path, "wb") as file:
            file.setnchannels(1)
            file.setsampwidth(2)
            file.setframerate(RATE)
            file.writeframes(tone.astype(np.int16).tobytes())
        lines.append(f"{path}\tsentence {number}\n")
    Path("speech.tsv").write_text("".join(lines))


write_mindrecord()
write_image_folder()
write_tar_shards()
write_json_lines()
write_corpora()
write_recordings()
