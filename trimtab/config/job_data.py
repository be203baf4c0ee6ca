"""Loads the tokenizer and the datasets that a job names, and makes their prompts with the job's settings."""

from typing import Any

from trimtab.config.job import Data, Eval, Job, Source
from trimtab.data.chat_template import ChatTemplate
from trimtab.data.dataset import Dataset, load_dataset
from trimtab.data.mix import Mix
from trimtab.data.model_files import ModelInfo, read_model_info
from trimtab.data.prompts import Prompts


def model_of(job: Job) -> ModelInfo:
    return read_model_info(job.model.name, job.model.revision, job.model.chat_template)


def load_training_data(job: Job) -> Dataset:
    if job.data.mix:
        return Mix({source.label: _load(source, job) for source in job.data.mix})
    return _load(_only_source(job.data), job)


def load_held_out(job: Job) -> Dataset | None:
    if job.eval.sets:
        return Mix({source.label: _load(source, job) for source in job.eval.sets})
    return _load(_only_source(job.eval), job) if job.eval.path else None


def prompts_of(
    dataset: Dataset, job: Job, model: ModelInfo, needs_answers: bool, tools: list[dict[str, Any]] | None = None
) -> Prompts:
    data = job.data
    arguments = dict(data.chat_template_kwargs or {})
    if tools:
        arguments["tools"] = tools
    template = ChatTemplate(model.tokenizer, data.system_prompt, data.apply_chat_template, arguments)
    left_out = dataset.unanswered if needs_answers else ()
    vocabulary = getattr(model.config, "vocab_size", None)
    return Prompts(dataset, template, data.max_prompt_tokens, left_out, vocabulary)


def _only_source(section: Data | Eval) -> Source:
    assert section.path
    return Source(path=section.path, subset=section.subset, split=section.split)


def _load(source: Source, job: Job) -> Dataset:
    prompt_keys = source if source.prompt_column or source.prompt_format else job.data
    return load_dataset(
        source.path,
        prompt_column=prompt_keys.prompt_column,
        answer_column=source.answer_column or job.data.answer_column,
        subset=source.subset,
        split=source.split,
        prompt_format=prompt_keys.prompt_format,
        prompts_optional=job.hands_over_rows,
    )
