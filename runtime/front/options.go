package main

import (
	"encoding/json"
	"fmt"
	"strconv"
)

type options struct {
	Seed             int64    `json:"seed"`
	Temperature      float64  `json:"temperature"`
	TopK             int      `json:"top_k"`
	TopP             float64  `json:"top_p"`
	MinP             float64  `json:"min_p"`
	TypicalP         float64  `json:"typical_p"`
	RepeatLastN      int      `json:"repeat_last_n"`
	RepeatPenalty    float64  `json:"repeat_penalty"`
	PresencePenalty  float64  `json:"presence_penalty"`
	FrequencyPenalty float64  `json:"frequency_penalty"`
	Stop             []string `json:"stop"`
	NumPredict       int      `json:"num_predict"`
	NumCtx           int      `json:"num_ctx"`
	NumBatch         int      `json:"num_batch"`
	NumGPU           int      `json:"num_gpu"`
	MainGPU          int      `json:"main_gpu"`
	NumThread        int      `json:"num_thread"`
	// These two cannot change an answer here: the context never shifts, and weights are always mapped.
	NumKeep int  `json:"num_keep"`
	UseMmap bool `json:"use_mmap"`
}

// resolveOptions lays the request's options over the model's, and those over Ollama's defaults.
func resolveOptions(contextLength int, m *model, requested json.RawMessage) (options, error) {
	o := options{
		Seed: -1, Temperature: 0.8, TopK: 40, TopP: 0.9, TypicalP: 1, RepeatLastN: 64, RepeatPenalty: 1,
		NumPredict: -1, NumCtx: contextLength, NumGPU: -1,
	}
	if m.parameters != nil {
		if err := json.Unmarshal(m.parameters, &o); err != nil {
			return o, fmt.Errorf("the parameters of model %q are damaged: %w", m.name, err)
		}
	}
	if requested != nil {
		// Ollama takes 40.0 where it wants 40, and a round trip through float64 drops the point.
		var loose any
		if json.Unmarshal(requested, &loose) == nil {
			requested, _ = json.Marshal(loose)
		}
		if err := decodeHonoured(requested, &o); err != nil {
			return o, badRequest("invalid options: %v", err)
		}
	}
	if o.NumCtx < 0 || o.NumBatch < 0 || o.NumThread < 0 || o.MainGPU < 0 {
		return o, badRequest("invalid options: num_ctx, num_batch, num_thread and main_gpu cannot be negative")
	}
	if o.NumCtx == 0 {
		o.NumCtx = contextLength
	}
	if o.NumPredict <= 0 {
		o.NumPredict = -1
	}
	return o, nil
}

// launch is everything that a runner is started with: a request that differs in any of it needs another.
type launch struct {
	weights, digest                                   string
	contextLength, batch, gpuLayers, mainGPU, threads int
}

func (o options) launch(m *model) launch {
	return launch{m.weights, m.digest, o.NumCtx, o.NumBatch, o.NumGPU, o.MainGPU, o.NumThread}
}

func (l launch) arguments() []string {
	args := []string{"--model", l.weights, "-c", strconv.Itoa(l.contextLength), "-np", "1", "--no-webui", "--offline"}
	add := func(wanted bool, flag string, value int) {
		if wanted {
			args = append(args, flag, strconv.Itoa(value))
		}
	}
	add(l.batch > 0, "-b", l.batch)
	add(l.gpuLayers >= 0, "-ngl", l.gpuLayers)
	add(l.mainGPU > 0, "--main-gpu", l.mainGPU)
	add(l.threads > 0, "-t", l.threads)
	return args
}

// completionFields are the options as llama-server takes them.
func (o options) completionFields() object {
	fields := object{
		"cache_prompt": true, "n_predict": o.NumPredict, "seed": o.Seed, "temperature": o.Temperature,
		"top_k": o.TopK, "top_p": o.TopP, "min_p": o.MinP, "typical_p": o.TypicalP,
		"repeat_last_n": o.RepeatLastN, "repeat_penalty": o.RepeatPenalty,
		"presence_penalty": o.PresencePenalty, "frequency_penalty": o.FrequencyPenalty,
	}
	if len(o.Stop) > 0 {
		fields["stop"] = o.Stop
	}
	return fields
}
