"""What TE's RoPE and attention mean, one sequence at a time, in the dtype of the inputs."""

import torch


def rope(
    t,
    freqs,
    tensor_format="sbhd",
    interleaved=False,
    start_positions=None,
    cu_seqlens=None,
    cp_size=1,
    cp_rank=0,
):
    if tensor_format == "thd":
        sequences = t.split((cu_seqlens // cp_size).diff().tolist())
    else:
        # Rows that share their positions are rotated together, since a test may have 2^16 of them.
        rows = t if tensor_format == "sbhd" else t.transpose(0, 1)
        sequences = [rows] if start_positions is None else rows.split(1, 1)
    rotated = []
    for number, x in enumerate(sequences):
        chunks = torch.arange(len(x) * cp_size, device=t.device).tensor_split(2 * cp_size)
        positions = torch.cat((chunks[cp_rank], chunks[-1 - cp_rank]))
        angles = freqs[positions + (0 if start_positions is None else start_positions[number])].to(t.dtype)
        angles = angles[:, 0] if tensor_format == "thd" else angles
        x, rest = x[..., : angles.shape[-1]], x[..., angles.shape[-1] :]
        a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        turned = torch.stack((-b, a), -1 if interleaved else -2).flatten(-2)
        rotated.append(torch.cat((x * angles.cos() + turned * angles.sin(), rest), -1))
    if tensor_format == "thd":
        return torch.cat(rotated)
    return torch.cat(rotated, 1).movedim(1, tensor_format.index("b")).contiguous()


def attention(
    q, k, v, *, qkv_format, attn_mask_type, window_size=None, bottom_right_diagonal=True, scale=None,
    lengths=None, starts=None, bias=None, sinks=None, statistics=False,
):  # fmt: skip
    """``lengths`` and ``starts`` are pairs of lists: for the queries and for the keys."""
    if qkv_format == "sbhd":
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    lengths = lengths or [[x.shape[1]] * len(x) for x in (q, k)]
    left, right = window_size or (-1, -1)
    if "causal" in attn_mask_type:
        right, bottom_right_diagonal = 0, "bottom_right" in attn_mask_type
    out, lses = q.new_zeros(*q.shape[:-1], v.shape[-1]), []
    for number, (queries, keys) in enumerate(zip(*lengths, strict=True)):
        rows, columns = (
            slice(starts[side][number], starts[side][number] + size) if starts else (number, slice(size))
            for side, size in enumerate((queries, keys))
        )
        key, value = (x[columns].repeat_interleave(q.shape[-2] // x.shape[-2], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[rows], key) * (scale or q.shape[-1] ** -0.5)
        if bias is not None:
            scores = scores + bias[number % len(bias), :, :queries, :keys]
        own = torch.arange(queries, device=q.device) + (keys - queries if bottom_right_diagonal else 0)
        ahead = torch.arange(keys, device=q.device) - own[:, None]
        scores = scores.masked_fill(
            (left >= 0) & (ahead < -left) | (right >= 0) & (ahead > right), -torch.inf
        )
        sink = scores.new_full((len(scores),), -1e30) if sinks is None else sinks
        scores = torch.cat((scores, sink.view(-1, 1, 1).expand(-1, queries, 1)), -1)
        out[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :-1], value)
        lses.append(scores.logsumexp(-1))
    out = out.transpose(0, 1) if qkv_format == "sbhd" else out
    if not statistics:
        return out
    return out, torch.cat(lses, -1) if qkv_format == "thd" else torch.stack(lses)


def bounds(lengths, device):
    return torch.tensor([0, *lengths], device=device).cumsum(0).int()
