"""Compresses one object body, one record, or one pack of them.

Many are under a kilobyte, where zstd alone saves little. So it starts from a preset dictionary of the text
that they usually share. The first stored byte names the preset. Stored data cannot be read without it, so
never edit this preset: add another.
"""

import threading

import zstandard

from decklog.errors import DecklogError

_FORMAT = b"\x01"
_LARGE_BYTES = 64 << 10
_PRESET = (
    b'":{}}},"manager":"helm","operation":"Update","time":"20":{}}},"manager":"kubectl-edit","operation":"'
    b'":{}}},"manager":"kubectl-patch","operation":"Update","time":"20'
    b'":{}}},"manager":"kubectl-create","operation":"Update","time":"20'
    b'Traceback (most recent call last):\n  File "/usr/local/lib/python3/site-packages/decklog/", line , in '
    b'{"kind":"Status","apiVersion":"v1","metadata":{},"status":"Success","details":{"name":"'
    b'{"kind":"Pod","apiVersion":"apps/v1","kind":"Deployment","kind":"Service","kind":"Secret","type":"Opaque"'
    b'"spec":{"replicas":1,"selector":{"matchLabels":{"app":"}},"template":{"containers":[{"name":"","image":"'
    b'","ports":[{"containerPort":,"protocol":"TCP"}],"env":[{"resources":{"limits":{"cpu":"","memory":"'
    b'"terminationMessagePath":"/dev/termination-log","terminationMessagePolicy":"File","imagePullPolicy":'
    b'"IfNotPresent"}],"restartPolicy":"Always","terminationGracePeriodSeconds":30,"dnsPolicy":"ClusterFirst",'
    b'"serviceAccountName":"default","securityContext":{},"schedulerName":"default-scheduler"'
    b'{"kind":"RoleBinding","apiVersion":"rbac.authorization.k8s.io/v1","subjects":[{"kind":"User",'
    b'"roleRef":{"apiGroup":"rbac.authorization.k8s.io","kind":"ClusterRole","name":"admin"}}'
    b'"f:roleRef":{},"f:subjects":{}"kind":"NetworkPolicy","apiVersion":"networking.k8s.io/v1"'
    b'{"kind":"ResourceQuota","spec":{"hard":{"limits.cpu":"","limits.memory":"","pods":"","requests.cpu":"'
    b'","requests.memory":"}},"status":{"hard":{"used":{"f:hard":{".":{},"f:pods":{}},"f:used":{".":{},'
    b'{"kind":"Namespace","kubernetes.io/metadata.name":"spec":{"finalizers":["kubernetes"]},'
    b'"status":{"phase":"Active"}}"manager":"kube-controller-manager""manager":"kubectl-client-side-apply"'
    b'"annotations":{"kubectl.kubernetes.io/last-applied-configuration":"{\\"apiVersion\\":\\"v1\\",\\"kind\\":\\"'
    b'\\",\\"metadata\\":{\\"annotations\\":{},\\"name\\":\\"\\",\\"namespace\\":\\"default\\"},\\"spec\\":{\\"}}\\n"},'
    b'{"f:metadata":{"f:annotations":{".":{},"f:kubectl.kubernetes.io/last-applied-configuration":{}},'
    b'"f:finalizers":{".":{},"v:\\"f:labels":{".":{},"f:app.kubernetes.io/managed-by":{}}'
    b'"deletionTimestamp":"","deletionGracePeriodSeconds":0,"labels":{"app.kubernetes.io/name":"'
    b'"status":{"conditions":[{"lastTransitionTime":"","message":"","observedGeneration":1,"reason":"'
    b'Succeeded","status":"True","type":"Ready"}],"status":"False""f:conditions":{},'
    b'{"kind":"ConfigMap","apiVersion":"v1","metadata":{"name":"","namespace":"default","uid":"'
    b'","resourceVersion":"","creationTimestamp":"20Z","ownerReferences":[{"apiVersion":"example.com/v1",'
    b'"kind":"","name":"","uid":"","controller":true,"blockOwnerDeletion":true}],"managedFields":[{"manager":'
    b'"decklog-","operation":"Apply","apiVersion":"v1","time":"20Z","fieldsType":"FieldsV1","fieldsV1":{"f:data":'
    b'{"f:value":{}},"f:metadata":{"f:ownerReferences":{"k:{\\"uid\\":\\"\\"}":{}}}}}]},"data":{"value":"'
    b'{"apiVersion":"/v1alpha1","kind":"","metadata":{"creationTimestamp":"20Z","generation":1,"managedFields":'
    b'[{"apiVersion":"","fieldsType":"FieldsV1","fieldsV1":{"f:spec":{".":{},"f:value":{}}},"manager":"kubectl",'
    b'"operation":"Update","time":"20Z"},{"apiVersion":"","fieldsType":"FieldsV1","fieldsV1":{"f:status":{".":{},'
    b'"f:observedGeneration":{}}},"manager":"decklog-","operation":"Update","subresource":"status","time":"20Z"}],'
    b'"name":"","namespace":"default","resourceVersion":"","uid":""},"spec":{"value":"'
    b'"},"status":{"observedGeneration":1}}{"metadata":{"resourceVersion":"'
    # The words of a packed Record, as MessagePack writes them.
    b"\xa4type\xa7message\xa9traceback\xa6tenant\xa3uid\xaageneration\xa5usage\xa4item\xa8resource\xa5limit"
    b"\xa5total\xa6shares\xa9namespace\xa4used\xa4hard\xa0\xa2ok\x91\x95\xa8modified\xcbA\xa6resync\xa4list"
    b"\xa0\xa2ok\x91\x95\xa5added\xcbA\xa0\x92\x96\xa3get\x95\xc0\x00\x96\xa3get\x95\xa0\xa9ConfigMap\xa7default"
    b"\xa0\xa0\xa0\xc0\x00\x92\x9a\x00\xa5apply\x95\xc0\x01\x9a\x01\xa5patch\x95\xa0\xa6status\xc4"
    b"\xc0\x02\xc0\xc0\xa0\x92\xb4decklog-\x80\xc0\xc2\xa0"
)


class _Codec(threading.local):
    """zstd contexts may not be shared between threads."""

    def __init__(self) -> None:
        preset = zstandard.ZstdCompressionDict(_PRESET, dict_type=zstandard.DICT_TYPE_RAWCONTENT)
        self.compress = zstandard.ZstdCompressor(level=5, dict_data=preset).compress
        self.compress_quickly = zstandard.ZstdCompressor(level=1, dict_data=preset).compress
        self.decompress = zstandard.ZstdDecompressor(dict_data=preset).decompress


_codec = _Codec()


def compress(data: bytes, *, repetitive: bool = False) -> bytes:
    """For what is `repetitive`, the fastest level does as well as one that takes three times as long.

    It also serves for large data, which would otherwise take most of a recorder's time to be a tenth smaller.
    """
    quickly = repetitive or len(data) > _LARGE_BYTES
    frame = _codec.compress_quickly(data) if quickly else _codec.compress(data)
    return _FORMAT + frame[len(zstandard.FRAME_HEADER) :]


def decompress(stored: bytes) -> bytes:
    if not stored.startswith(_FORMAT):
        raise DecklogError("the database holds content in an unknown format; upgrade decklog")
    return _codec.decompress(zstandard.FRAME_HEADER + stored[1:])
