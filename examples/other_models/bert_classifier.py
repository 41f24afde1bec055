"""Quantize a sentiment classifier from text, and keep its accuracy within 1%.

optimum-cli export onnx -m distilbert/distilbert-base-uncased-finetuned-sst-2-english bert
python bert_classifier.py bert bert-int8 reviews.csv
"""

import sys

from pipeline import Job, quantize

model, output, reviews = sys.argv[1:]  # the data has the columns text and label
report = quantize(Job(model, output, reviews, method="static", labels="label"))
for trial in report.accuracy_tuning.trials:
    print(f"{trial.float_operators} operators in float: accuracy {trial.score:.1%}")
print(f"Top-1 agreement on held-out rows: {report.validation.top1_agreement:.1%}")
