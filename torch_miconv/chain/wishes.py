"""What a launch graph would like a chain's last stage to do besides, to spare a copy or a pass."""

import dataclasses

from torch import Tensor

from torch_miconv.chain.joining import Place
from torch_miconv.chain.moved import Use
from torch_miconv.chain.op import Flow, Link
from torch_miconv.chain.ops import OPS
from torch_miconv.chain.staging import Stage, Tensors, split
from torch_miconv.problem.epilogue import Scalars


@dataclasses.dataclass
class Wishes:
    place: Place | None = None
    activation: Link | None = None  # that another reader applies to the result
    second: Tensor | None = None  # that reader's result, if the stage gave it

    def granted(self, stage: Stage, tensors: Tensors, flow: Flow) -> tuple[Stage, Tensors]:
        """The stage that does what it can of these, and its further tensors."""
        if flow.use == Use.SEEN:
            return stage, {}
        places = self.place and stage.channels_last
        if places and (destination := self.place(flow.shape, flow.x)) is not None:  # type: ignore[misc]
            return stage, {"destination": destination}
        if not (self.activation and stage.call and stage.activation == "identity") or flow.order:
            return stage, {}
        if stage.settings.get("measures"):
            return stage, {}
        name, values = self.activation
        if not OPS[name].join(values, flow._replace(held=(), use=Use.UNSEEN)):
            return stage, {}
        if values.get("afresh") and flow.afresh() is not flow:  # the two results would need different marks
            return stage, {}
        vectors, settings = split(flow.x, (self.activation,))
        del vectors["x"]
        numbers = {key: settings[key] for key in Scalars._fields if key in settings}
        stage = stage._replace(settings=stage.settings | {"second": settings["mode"]})
        return stage._replace(scalars=stage.scalars._replace(**numbers)), vectors
