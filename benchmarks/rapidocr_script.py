"""A RapidOCR program that does not reference Ulna. Arguments: THREADS WARMUP_PAGE PAGE...

RapidOCR loads its models on the first page, so that page is not timed.
"""

import json
import sys
import time

import onnxruntime
from rapidocr import RapidOCR

if __name__ == "__main__":
    threads, warmup_page, *pages = sys.argv[1:]
    recognize_text = RapidOCR(
        params={
            "Global.log_level": "error",
            "EngineConfig.onnxruntime.intra_op_num_threads": int(threads),
        }
    )
    recognize_text(warmup_page)
    start_time = time.perf_counter()
    texts = [recognize_text(page).txts for page in pages]
    seconds = time.perf_counter() - start_time
    print(json.dumps({"engine": onnxruntime.__name__, "seconds": seconds, "texts": texts}))
