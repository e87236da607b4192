"""The folder that export writes, with its detectors' revisions. Nothing here needs ONNX.

    boxsieve.json               the format's number
    build_plans.sh              for the current revisions that have plans
    NAME.boxsieve.json          the manifest of NAME's current revision
    NAME/, NAME_tensor/, ...    its models
    NAME/revisions/2/           the manifest and the models of another revision

Triton takes every folder at the top for a model, hidden ones too, but passes over a model's folders that are not
numbers. All are plain files, since zip and object stores keep no links.
"""
