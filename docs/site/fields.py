"""An extension for griffe, which reads the docstrings, and knows nothing of msgspec or of inherited fields."""

import griffe


class AllFields(griffe.Extension):
    """Lists every field of a struct or a dataclass among its attributes, with its type and its default."""

    def on_class(self, *, cls, **_):
        lineage = [cls, *cls.mro()]
        is_struct = any(str(base) == "Struct" for each in lineage for base in each.bases)
        if not (cls.docstring and (is_struct or "dataclass" in cls.labels)):
            return
        described = {
            attribute.name: attribute.description
            for each in reversed(lineage)
            if each.docstring
            for section in each.docstring.parse("google")
            if section.kind is griffe.DocstringSectionKind.attributes
            for attribute in section.value
        }
        fields = [
            griffe.DocstringAttribute(name, annotation=field.annotation, description=_description(field, described))
            for each in lineage
            for name, field in each.attributes.items()
            if not (name.startswith("_") or field.inherited or "property" in field.labels)
        ]
        sections = cls.docstring.parsed
        sections[:] = [section for section in sections if section.kind is not griffe.DocstringSectionKind.attributes]
        if fields:
            sections.insert(1, griffe.DocstringSectionAttributes(fields))


def _description(field, described):
    has_plain_default = field.value is not None and not isinstance(field.value, griffe.ExprCall)
    return f"{described.get(field.name, '')} {f'Default: `{field.value}`.' if has_plain_default else ''}".strip()
