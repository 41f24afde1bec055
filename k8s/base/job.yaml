# Any setting of `shardquant quantize`. No shell reads this file.
model: s3://my-bucket/model
output: s3://my-bucket/model-int4
calibration: s3://my-bucket/calibration/
publish: my-name/model-int4
