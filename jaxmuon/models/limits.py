"""The types of a model's sizes. Their limits are far above any real model's, and stop a mistyped one at once."""

from typing import Annotated

from pydantic import Field

MAX_LAYERS = 2**12

Layers = Annotated[int, Field(gt=0, le=MAX_LAYERS)]
Vocabulary = Annotated[int, Field(gt=0, le=2**24)]
Width = Annotated[int, Field(gt=0, le=2**20)]
HeadCount = Annotated[int, Field(gt=0, le=2**12)]
HeadWidth = Annotated[int, Field(gt=0, le=2**14)]
ExpertCount = Annotated[int, Field(gt=0, le=2**16)]
SharedExpertCount = Annotated[int, Field(gt=0, le=2**8)]
Length = Annotated[int, Field(gt=0, lt=2**31)]  # Positions are int32.
Gain = Annotated[float, Field(gt=0, le=1e9)]
Scale = Annotated[float, Field(ge=1e-9, le=1e9)]  # RoPE takes logarithms and squares of these.
