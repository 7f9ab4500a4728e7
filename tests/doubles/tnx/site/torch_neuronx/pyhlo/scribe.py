"""Records `f32[2, 3].Add(a, b)` and its like as the instructions of an XLA module."""

import functools
import itertools
import re

from torch_neuronx.pyhlo.messages import HloModuleProto, PrimitiveType, ShapeProto

OPCODES = {"Exp": "exponential", "Sin": "sine", "Cos": "cosine"}


class HloShape:
    """A type, or the value of an instruction of that type."""

    def __init__(self, scribe, shape_proto, instruction=None):
        self.scribe = scribe
        self.shape_proto = shape_proto
        self.instruction = instruction
        self.aliased = None

    @property
    def sizes(self):
        return tuple(self.shape_proto.dimensions)

    @property
    def dtype(self):
        return self.scribe.get_dtype(self.shape_proto.element_type)

    def __getitem__(self, sizes):
        sizes = [sizes] if isinstance(sizes, int) else list(sizes)
        shape = ShapeProto(
            element_type=self.shape_proto.element_type,
            dimensions=sizes,
            is_dynamic_dimension=[False] * len(sizes),
            layout={"minor_to_major": reversed(range(len(sizes)))},
        )
        return HloShape(self.scribe, shape)

    def __call__(self, *members):
        shapes = [member.shape_proto for member in members]
        shape = ShapeProto(element_type=PrimitiveType.TUPLE, tuple_shapes=shapes)
        return HloShape(self.scribe, shape)

    def __getattr__(self, name):
        if not name[0].isupper():
            raise AttributeError(name)
        opcode = OPCODES.get(name) or re.sub("(?<=.)(?=[A-Z])", "-", name).lower()
        return functools.partial(self.scribe.record, opcode, self.shape_proto)

    def get_tuple_element(self, tuple_index):
        member = HloShape(self.scribe, self.shape_proto.tuple_shapes[tuple_index])
        return member.GetTupleElement(self, tuple_index=tuple_index)

    def set_alias_to(self, parameter, must=False):
        self.aliased = {
            "parameter_number": parameter.instruction.parameter_number,
            "kind": 2 if must else 1,
        }


class HloScribe:
    def __init__(self, serializer):
        self.serializer = serializer
        self.module_proto = HloModuleProto()
        self.ids = itertools.count(1)
        self.open_computations = []
        for name, element_type in PrimitiveType.items():
            scalar = HloShape(self, ShapeProto(element_type=element_type))[()]
            setattr(self, name.lower(), scalar)

    def get_dtype(self, element_type):
        return getattr(self, PrimitiveType.Name(element_type).lower())

    def __call__(self, function):
        entry = self.trace(function)
        module = self.module_proto
        module.name = module.entry_computation_name = entry.name
        module.entry_computation_id = entry.id
        module.host_program_shape.CopyFrom(entry.program_shape)
        return self

    def trace(self, function):
        computation = HloModuleProto().computations.add(id=next(self.ids))
        computation.name = f"{function.__name__.strip('<>')}.{computation.id}"
        self.open_computations.append(computation)
        root = function(self)
        self.open_computations.pop()
        computation.root_id = root.instruction.id
        computation.program_shape.result.CopyFrom(root.shape_proto)
        parameters = [step for step in computation.instructions if step.opcode == "parameter"]
        for parameter in sorted(parameters, key=lambda step: step.parameter_number):
            computation.program_shape.parameters.append(parameter.shape)
            computation.program_shape.parameter_names.append(parameter.name)
        self.module_proto.computations.append(computation)  # after those that it calls
        return computation

    def record(self, opcode, shape, *operands, to_apply=None, **fields):
        if to_apply:
            fields["called_computation_ids"] = [self.trace(to_apply).id]
        if "constant_value" in fields:
            kind = PrimitiveType.Name(shape.element_type).lower()
            value = self.serializer(fields.pop("constant_value"), kind)
            fields["literal"] = {"shape": shape, f"{kind}s": value}
        if groups := fields.get("replica_groups"):
            fields["replica_groups"] = [{"replica_ids": group} for group in groups]
        if opcode == "tuple":
            for index, operand in enumerate(operands):
                if operand.aliased:
                    aliases = self.module_proto.input_output_alias.entries
                    aliases.add(output_shape_index=[index], **operand.aliased)
        number = next(self.ids)
        instruction = self.open_computations[-1].instructions.add(
            name=f"{opcode}.{number}",
            id=number,
            opcode=opcode,
            shape=shape,
            operand_ids=[operand.instruction.id for operand in operands],
            **fields,
        )
        return HloShape(self, shape, instruction)
