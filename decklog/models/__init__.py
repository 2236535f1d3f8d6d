"""Typed views of Kubernetes objects and of the values in them. Authors import these from `decklog`.

Start with `resource`, which has the base classes and turns models into JSON and back.

- `open` has the base of generated models, which `fitting` and `unset` help to keep every field.
- `quantity`, `selectors`, `times` and `secret` are types of values. `annotation_access` hides what a
  controller may not see of a cached object.
- `columns` and `crd_options` are what a model can say about its CRD, and `path_checks` checks a field path
  against a model.
"""
