package main

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"reflect"
	"slices"
)

type options struct {
	Seed             integer    `json:"seed"`
	Temperature      float64    `json:"temperature"`
	TopK             integer    `json:"top_k"`
	TopP             float64    `json:"top_p"`
	MinP             float64    `json:"min_p"`
	TypicalP         float64    `json:"typical_p"`
	RepeatLastN      integer    `json:"repeat_last_n"`
	RepeatPenalty    float64    `json:"repeat_penalty"`
	PresencePenalty  float64    `json:"presence_penalty"`
	FrequencyPenalty float64    `json:"frequency_penalty"`
	Stop             stringList `json:"stop"`
	NumPredict       integer    `json:"num_predict"`
	NumKeep          integer    `json:"num_keep"`
	NumCtx           integer    `json:"num_ctx"`
	NumBatch         integer    `json:"num_batch"`
	NumGPU           integer    `json:"num_gpu"`
	MainGPU          integer    `json:"main_gpu"`
	NumThread        integer    `json:"num_thread"`
}

// An integer may be written with a fraction, which Ollama drops.
type integer int

func (i *integer) UnmarshalJSON(data []byte) error {
	const largestExact = 1 << 53
	number := float64(*i)
	err := json.Unmarshal(data, &number)
	*i = integer(math.Mod(number, largestExact))
	return err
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
		NumKeep:       4,
		NumCtx:        integer(contextLength),
		NumGPU:        autoGPULayers,
	}
}

// resolveOptions lays the request's options over the model's, and those over the defaults.
func resolveOptions(contextLength int, m *model, requested object) (options, error) {
	o := defaultOptions(contextLength)
	if m.parameters != nil {
		if err := json.Unmarshal(m.parameters, &o); err != nil {
			return o, fmt.Errorf("the parameters of model %q are damaged: %w", m.name, err)
		}
	}

	var ignored []string
	for _, name := range slices.Sorted(maps.Keys(requested)) {
		value := requested[name]
		if value == nil {
			continue
		}
		if !isOption(name) {
			ignored = append(ignored, name)
		} else if err := json.Unmarshal([]byte(toJSON(object{name: value})), &o); err != nil {
			return o, badRequest("invalid option %q: %v", name, err)
		}
	}
	if ignored != nil {
		slog.Warn("options without effect", "names", fmt.Sprintf("%.200s", toJSON(ignored)))
	}

	if o.NumCtx <= 0 {
		o.NumCtx = integer(contextLength)
	}
	return o, nil
}

func isOption(name string) bool {
	for field := range reflect.TypeFor[options]().Fields() {
		if field.Tag.Get("json") == name {
			return true
		}
	}
	return false
}

// completionFields are the options as llama-server takes them. Ollama accepts any number, so one
// that is out of range becomes the nearest that means the same.
func (o options) completionFields() object {
	if o.NumPredict <= 0 {
		o.NumPredict = noLimit
	}
	if o.RepeatPenalty <= 0 {
		o.RepeatPenalty = 1
	}
	probability := func(value float64) float64 { return min(max(value, 0), 1) }
	fields := object{
		"cache_prompt":      true,
		"n_predict":         o.NumPredict,
		"n_keep":            o.NumKeep,
		"seed":              o.Seed,
		"temperature":       o.Temperature,
		"top_k":             o.TopK,
		"top_p":             probability(o.TopP),
		"min_p":             probability(o.MinP),
		"typical_p":         probability(o.TypicalP),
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
