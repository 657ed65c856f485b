"""Download images into WebDataset shards. Stop it at any moment and run it again, and it goes on.

pip install aiohttp
python examples/download_images.py urls.txt shards  # one URL on each line
"""

import asyncio
import sys
from pathlib import Path

import aiohttp

import aioloader as al


async def main(urls: list[str], folder: str) -> None:
    timeout = aiohttp.ClientTimeout(total=30)
    async with aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as session:

        async def download(url: str) -> dict:
            async with session.get(url) as reply:
                return {"jpg": await reply.read(), "json": {"url": url}}

        images = al.dataset(urls).map(download, concurrency=64, retries=3)
        result = await al.awrite(images, folder, format="tar", on_error="skip")

    print(f"Wrote {result.written} images.")
    for row in result.skipped:
        print("Gave up on", urls[row])


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]).read_text().split(), sys.argv[2]))
