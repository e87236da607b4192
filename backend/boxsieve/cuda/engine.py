"""The CUDA engine's Python side: one allocation and a few launches per call. Counts stay on the device."""

import functools
from collections.abc import Sequence

import numpy as np

from boxsieve.core.plan import Plan
from boxsieve.core.records import dtype_of
from boxsieve.cuda.declarations import IMAGE_BYTES, ImageCounts
from boxsieve.cuda.device import Device, Launch, ServingDevice
from boxsieve.cuda.footprint import Footprint
from boxsieve.cuda.schedule import SET_UP, WORK, Schedule, WaveLaunch

_IMAGE = np.dtype({"names": ["counts"], "formats": [dtype_of(ImageCounts)], "itemsize": IMAGE_BYTES})


def _footprint(plan: Plan) -> Footprint:
    if Footprint not in plan.cache:
        plan.cache[Footprint] = Footprint(plan)
    return plan.cache[Footprint]


def _schedule(plans: Sequence[Plan]) -> Schedule:
    if len(plans) > 1:
        return Schedule([_footprint(plan) for plan in plans])
    cache = plans[0].cache
    if Schedule not in cache:
        cache[Schedule] = Schedule([_footprint(plans[0])])
    return cache[Schedule]


class CudaSurvivors:
    """One call. It owns its scratch memory, so calls on other streams and threads share nothing with it."""

    def __init__(self, device: Device, plans: Sequence[Plan]) -> None:
        self._device, self._plans = device, plans
        self.schedule = _schedule(plans)
        self._scratch, self._address = device.allocate(self.schedule.scratch_bytes)

    def launch(self, table: bytearray, kernels: Sequence[WaveLaunch], *, table_only: bool = False) -> None:
        """Bring the table to the device, and queue `kernels` after it."""
        schedule, address = self.schedule, self._address
        arrays = address, address + schedule.segments_at, address + schedule.groups_at, address + schedule.records_at
        work = WORK.pack(*arrays, 0)
        inline, upload, upload_address = table + schedule.table_suffix, None, 0
        if not schedule.is_inline:
            upload, upload_address = self._device.upload(np.frombuffer(inline, np.uint8))
            inline = bytearray()
        set_up = SET_UP.pack(work, address + schedule.plans_at, upload_address, schedule.records, table_only, inline)
        launches: list[Launch] = [(*schedule.set_up, set_up)]
        for config, first_rank in kernels:
            launches.append((*config, WORK.pack(*arrays, first_rank) if first_rank else work))
        self._device.launch(launches, (self._scratch, upload), self._plans)

    def total(self) -> int:
        bounds = [(plan.layout.placeholder, _footprint(plan).image_limit) for plan in self._plans]
        least, most = np.repeat(bounds, [plan.job.images for plan in self._plans], axis=0).T
        return int(np.maximum(np.minimum(self._images["survivors"], most), least).sum())

    def candidates(self) -> int:
        return int(self._images["selected"].sum(dtype=np.int64))

    def fetch_counts(self, device: ServingDevice) -> None:
        """Have the counts come with the stream's next wait, so that `total` and `candidates` need none of their own."""
        self._images = device.fetch(self._address, self.schedule.images * IMAGE_BYTES).view(_IMAGE)["counts"]

    def pack(self, table: bytearray) -> None:
        self.launch(table, self.schedule.pack, table_only=True)

    @functools.cached_property
    def _images(self) -> np.ndarray:
        return self._device.download(self._address, self.schedule.images * IMAGE_BYTES).view(_IMAGE)["counts"]


class CudaEngine:
    def __init__(self, device: Device) -> None:
        self.device = device

    def run(self, plans: Sequence[Plan], table: bytearray) -> CudaSurvivors:
        call = CudaSurvivors(self.device, plans)
        call.launch(table, call.schedule.search + call.schedule.pack)
        return call

    def search(self, plans: Sequence[Plan], table: bytearray) -> CudaSurvivors:
        call = CudaSurvivors(self.device, plans)
        call.launch(table, call.schedule.search)
        return call

    def decode(self, plans: Sequence[Plan], table: bytearray) -> None:
        call = CudaSurvivors(self.device, plans)
        call.launch(table, call.schedule.decode, table_only=True)
