import copy
import io

import pytest
import torch

import torch_npu
from support import run_python
from torch_npu import Format, get_npu_format, get_storage_size, npu_format_cast


@pytest.fixture
def internal_formats():
    torch.npu.config.allow_internal_format = True
    yield
    torch.npu.config.allow_internal_format = False


@pytest.mark.parametrize(
    ("rank", "name"), [(0, "ND"), (3, "ND"), (4, "NCHW"), (5, "NCDHW"), (6, "ND")]
)
def test_new_tensors_follow_their_rank_and_views_their_storage(rank, name):
    made = torch.ones([2] * rank, device="npu")
    for tensor in (made, made + 1, made.cpu().npu(), made.view(-1)):
        assert str(get_npu_format(tensor)) == name


@pytest.mark.usefixtures("internal_formats")
@pytest.mark.parametrize(
    ("shape", "dtype", "wanted", "elements"),
    [
        ((2, 17, 5), torch.float16, Format.FRACTAL_NZ, 2 * 32 * 16),
        ((3, 33), torch.int8, Format.FRACTAL_NZ, 16 * 64),
        ((3, 5), torch.float32, Format.FRACTAL_NZ_C0_4, 16 * 8),
        ((2, 3, 4, 5), torch.float32, Format.NC1HWC0, 2 * 16 * 4 * 5),
        ((17, 2), torch.float16, Format.NC1HWC0, 32 * 2),
        ((2, 3, 4, 5), torch.float16, Format.FRACTAL_Z, 16 * 16 * 4 * 5),
        ((2, 3, 1, 4, 5), torch.float16, Format.NDC1HWC0, 2 * 16 * 4 * 5),
    ],
)
def test_internal_formats_pad_the_storage_and_keep_the_values(shape, dtype, wanted, elements):
    plain = torch.randint(50, shape).to("npu", dtype)
    cast = npu_format_cast(plain, wanted)
    assert (get_npu_format(cast[0]), get_storage_size(cast)) == (wanted, elements)
    assert (cast.shape, cast.stride()) == (plain.shape, plain.stride())
    assert (cast + 1).cpu().equal(plain.cpu() + 1)
    assert get_npu_format(plain) != wanted
    assert npu_format_cast(cast, wanted) is cast
    assert get_storage_size(npu_format_cast(cast, plain)) == plain.numel()
    assert (
        get_storage_size(torch_npu.empty_with_format(shape, dtype=dtype, acl_format=wanted))
        == elements
    )
    assert torch_npu.npu_format_cast_(plain, wanted) is plain
    assert (get_npu_format(plain), plain.tolist()) == (wanted, cast.tolist())


def test_between_base_formats_the_input_is_relabelled():
    tensor = torch.ones(2, 2, device="npu")
    assert npu_format_cast(tensor, Format.NHWC) is tensor
    assert get_npu_format(tensor) == Format.NHWC


@pytest.mark.filterwarnings("ignore:Cannot create tensor with internal format")
def test_casts_that_give_a_base_format():
    assert get_npu_format(npu_format_cast(torch.ones(4, device="npu"), 29)) == Format.ND
    assert get_npu_format(npu_format_cast(torch.ones(1, 1, 1, 1, device="npu"), 3)) == Format.NCHW
    assert get_npu_format(torch_npu.empty_with_format((1, 1, 1, 1), device="npu")) == Format.NCHW
    assert (
        get_npu_format(torch_npu.empty_with_format((1,), device="npu", acl_format=0)) == Format.ND
    )


def test_a_cast_is_differentiable():
    x = torch.ones(2, 2, device="npu", requires_grad=True)
    (npu_format_cast(x, 29) * 3).sum().backward()
    assert x.grad.tolist() == [[3, 3], [3, 3]]


def test_saving_copying_and_printing():
    cast = npu_format_cast(torch.ones(2, 3, device="npu"), 29)
    file = io.BytesIO()
    torch.save(cast, file)
    for duplicate in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(cast)):
        assert (get_npu_format(duplicate), get_storage_size(duplicate)) == (Format.FRACTAL_NZ, 256)
        assert duplicate.equal(cast)
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cpu").equal(torch.ones(2, 3))
    assert repr(cast) == repr(torch.ones(2, 3))
    assert "device='npu:0'" in repr(cast + 0)


def test_the_dtypes_of_tiles_change_no_value():
    codes = torch.arange(64, device="npu").byte().view(4, 16)
    dtypes = {"customize_dtype": torch.float8_e4m3fn, "input_dtype": torch_npu.float4_e2m1fn_x2}
    tiled = npu_format_cast(codes, 29, **dtypes)
    assert get_npu_format(tiled) == 29
    assert torch.equal(tiled.cpu(), codes.cpu())
    assert get_npu_format(npu_format_cast(codes, 29, torch.int8)) == 29


def test_refusals():
    tensor = torch.ones(2, 2, device="npu")
    for call, message in [
        (lambda: get_npu_format(tensor.cpu()), "must be on the npu device"),
        (lambda: get_storage_size(tensor.cpu()), "must be on the npu device"),
        (lambda: npu_format_cast(tensor, 99), "99 is not a storage format"),
        (lambda: npu_format_cast(tensor, 29, customize_dtype=99), "customize_dtype"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


def test_the_950_does_not_copy_into_internal_formats():
    code = """
        x = torch.ones(2, 2, device="npu")
        assert torch.npu.memory_stats()["allocated_bytes.all.current"] == 512
        torch_npu.npu_format_cast(x, 29).copy_(x)
    """
    assert "internal-format-write" in run_python(code, check=False, ANYNPU_CHIP="950").stderr
