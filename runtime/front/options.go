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

	// These cannot change an answer here: the context never shifts, and the file is always mapped.
	NumKeep int  `json:"num_keep"`
	UseMmap bool `json:"use_mmap"`
}

const (
	randomSeed    = -1
	noLimit       = -1
	autoGPULayers = -1
)

// defaultOptions are Ollama's.
func defaultOptions(contextLength int) options {
	return options{
		Seed:          randomSeed,
		Temperature:   0.8,
		TopK:          40,
		TopP:          0.9,
		TypicalP:      1,
		RepeatLastN:   64,
		RepeatPenalty: 1,
		NumPredict:    noLimit,
		NumCtx:        contextLength,
		NumGPU:        autoGPULayers,
	}
}

// resolveOptions lays the request's options over the model's, and those over the defaults.
func resolveOptions(contextLength int, m *model, requested json.RawMessage) (options, error) {
	o := defaultOptions(contextLength)
	if m.parameters != nil {
		if err := json.Unmarshal(m.parameters, &o); err != nil {
			return o, fmt.Errorf("the parameters of model %q are damaged: %w", m.name, err)
		}
	}
	if requested != nil {
		if err := decodeStrict(normaliseNumbers(requested), &o); err != nil {
			return o, badRequest("invalid options: %v", err)
		}
	}

	if min(o.NumCtx, o.NumBatch, o.NumThread, o.MainGPU) < 0 {
		return o, badRequest(
			"invalid options: num_ctx, num_batch, num_thread and main_gpu cannot be negative")
	}
	if o.NumCtx == 0 {
		o.NumCtx = contextLength
	}
	if o.NumPredict <= 0 {
		o.NumPredict = noLimit
	}
	return o, nil
}

// normaliseNumbers rewrites 40.0 as 40, because Ollama accepts either for an integer. Decoding and
// encoding again does that.
func normaliseNumbers(data []byte) []byte {
	var value any
	if json.Unmarshal(data, &value) != nil {
		return data
	}
	normalised, _ := json.Marshal(value) // What was decoded can be encoded.
	return normalised
}

// A runnerConfig is everything that a runner is started with. A request that differs in any of it
// needs another runner.
type runnerConfig struct {
	weights       string
	digest        string
	contextLength int
	batch         int
	gpuLayers     int
	mainGPU       int
	threads       int
}

func (o options) runnerConfig(m *model) runnerConfig {
	return runnerConfig{
		weights:       m.weights,
		digest:        m.digest,
		contextLength: o.NumCtx,
		batch:         o.NumBatch,
		gpuLayers:     o.NumGPU,
		mainGPU:       o.MainGPU,
		threads:       o.NumThread,
	}
}

func (c runnerConfig) arguments() []string {
	args := []string{
		"--model", c.weights,
		"-c", strconv.Itoa(c.contextLength),
		"-np", "1",
		"--no-webui",
		"--offline",
	}
	if c.batch > 0 {
		args = append(args, "-b", strconv.Itoa(c.batch))
	}
	if c.gpuLayers >= 0 {
		args = append(args, "-ngl", strconv.Itoa(c.gpuLayers))
	}
	if c.mainGPU > 0 {
		args = append(args, "--main-gpu", strconv.Itoa(c.mainGPU))
	}
	if c.threads > 0 {
		args = append(args, "-t", strconv.Itoa(c.threads))
	}
	return args
}

// completionFields are the options as llama-server takes them.
func (o options) completionFields() object {
	fields := object{
		"cache_prompt":      true,
		"n_predict":         o.NumPredict,
		"seed":              o.Seed,
		"temperature":       o.Temperature,
		"top_k":             o.TopK,
		"top_p":             o.TopP,
		"min_p":             o.MinP,
		"typical_p":         o.TypicalP,
		"repeat_last_n":     o.RepeatLastN,
		"repeat_penalty":    o.RepeatPenalty,
		"presence_penalty":  o.PresencePenalty,
		"frequency_penalty": o.FrequencyPenalty,
	}
	if len(o.Stop) > 0 {
		fields["stop"] = o.Stop
	}
	return fields
}
