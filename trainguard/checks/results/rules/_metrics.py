"""What a metric's name says about it."""

import re

_QUALIFIERS = {"overall", "macro", "micro", "weighted", "mean", "avg", "score", "eval", "val", "test", "binary"}
_KINDS = {
    "accuracy": "(top_?1_|balanced_)?acc(uracy)?(_?1)?",
    "f1": "f_?1|f_?measure|fscore",
    "correlation": "mcc|matthews(_corr(elation|coef)?)?|(cohen_)?kappa|(pearson|spearman)(_?r|_corr(elation)?)?|r2",
    "auc": "(roc_)?auc|auc_roc|auroc",
    "share": "(average_)?precision|recall|hit_rate|jaccard|iou|dice|mrr|ndcg",
    "exact match": "em|exact(_match)?",
    "overlap": "(sacre)?bleu|rouge_?(1|2|l|lsum)?|chrf|meteor",
    "error rate": "wer|cer",
}


def kind_of(name: str) -> str | None:
    """None unless the whole name is a well-known metric: the F1 of one class, or a top-5 accuracy, is not."""
    plain = "_".join(word for word in re.findall("[a-z0-9]+", name.lower()) if word not in _QUALIFIERS)
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, plain)), None)
