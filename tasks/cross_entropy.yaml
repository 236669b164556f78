name: cross_entropy
description: Each row's cross-entropy loss, and the gradient of their sum with respect to the logits.
dtype: bfloat16
shapes:
  main: {B: 8192, V: 32768}
inputs:
  logits: [B, V]
  labels: {shape: [B], dtype: int64, range: [0, V]}
outputs:
  loss:    {shape: [B], dtype: float32}
  dlogits: [B, V]
reference: |
  top = logits.max(axis=1, keepdims=True)
  shifted = logits - top
  e = np.exp(shifted)
  sum_exp = e.sum(axis=1, keepdims=True)
  loss = np.log(sum_exp[:, 0]) - shifted[np.arange(B), labels]
  dlogits = e / sum_exp - (np.arange(V) == labels[:, None])
peer: |
  log_p = F.log_softmax(logits.float(), dim=1)
  loss = F.nll_loss(log_p, labels, reduction="none")
  chosen = torch.arange(V, device=logits.device) == labels[:, None]
  dlogits = (log_p.exp() - chosen.float()).to(logits.dtype)
baseline: ../baselines/cross_entropy.cu
