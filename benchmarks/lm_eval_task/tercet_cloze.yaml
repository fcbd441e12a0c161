# A model wrote these questions and chose their answers. They serve to compare two back ends, and
# say nothing of a model's quality. The data's path is relative to the repository's root.
task: tercet_cloze
dataset_path: json
dataset_kwargs:
  data_files:
    test: benchmarks/lm_eval_task/questions.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: context
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
  - metric: acc_norm
    aggregation: mean
    higher_is_better: true
metadata:
  version: 1
