"""Gives one photograph the colours of another, by the optimal transport between their pixels.

    pip install scikit-learn pillow
    python examples/colours.py colours.jpg [SOURCE TARGET]

The default photographs come with scikit-learn. They are by danielbuechele and vultilion, under CC BY 2.0.
"""

import sys
import time

import numpy as np
from keopsc.solve import sinkhorn
from PIL import Image
from sklearn.datasets import load_sample_image

HEIGHT = 240


def main(path: str, *given: str) -> None:
    names = "china.jpg", "flower.jpg"
    images = [np.asarray(Image.open(own).convert("RGB")) for own in given]
    images = images or [load_sample_image(name) for name in names]
    # Each colour is one point, and weighs as much as its pixels.
    (x, pixels, a), (y, _, b) = (
        np.unique(image.reshape(-1, 3), axis=0, return_inverse=True, return_counts=True)
        for image in images
    )
    x, y = ((colours / 255).astype(np.float32) for colours in (x, y))

    start = time.perf_counter()
    transport = sinkhorn(x, y, blur=0.03, a=a / a.sum(), b=b / b.sum(), debias=False)
    moved = transport.map()[pixels].reshape(images[0].shape)
    print(f"{len(x)} colours onto {len(y)} in {time.perf_counter() - start:.1f} s")
    print(transport.outcome.message)

    panels = [Image.fromarray(own) for own in (*images, np.uint8(255 * moved + 0.5))]
    panels = [own.resize((own.width * HEIGHT // own.height, HEIGHT)) for own in panels]
    Image.fromarray(np.hstack(panels)).save(path)


if __name__ == "__main__":
    main(*sys.argv[1:] or ["colours.jpg"])
