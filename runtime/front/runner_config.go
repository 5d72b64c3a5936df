package main

import (
	"fmt"
	"math"
	"strconv"
)

const (
	minContext = 4
	maxThreads = 256

	// These are the runtime's own limits, unless it is given others.
	runtimeBatch = 512
	runtimeQueue = 512
)

// A runnerConfig is everything that a runner is started with. A request that differs in any of it
// needs another runner.
type runnerConfig struct {
	weights weightsFile
	// contextLength is that of each of the parallel requests.
	contextLength int
	parallel      int
	maxQueue      int
	batch         int
	cpuOnly       bool
	mainGPU       int
	threads       int
}

// runnerConfig caps the context at what the model was trained for, as Ollama does. It fails for a
// model that has an adapter or cannot be read.
func (o options) runnerConfig(m *model, s settings) (runnerConfig, error) {
	if m.hasAdapter {
		return runnerConfig{}, badRequest(
			"model %q has a LoRA adapter, which this server cannot apply; merge it first", m.name)
	}
	metadata, err := m.metadata()
	if err != nil {
		return runnerConfig{}, err
	}

	contextLength := max(int(o.NumCtx), minContext)
	key := fmt.Sprint(metadata["general.architecture"], ".context_length")
	if trained, _ := metadata[key].(uint64); trained > 0 && trained < uint64(contextLength) {
		contextLength = int(trained)
	}
	batch := runtimeBatch
	if o.NumBatch > 0 {
		batch = min(int(o.NumBatch), runtimeBatch)
	}
	return runnerConfig{
		weights:       m.weights,
		contextLength: contextLength,
		parallel:      s.parallel,
		maxQueue:      s.maxQueue,
		batch:         batch,
		// A model is never split, so any other number of layers leaves the choice to the runtime.
		cpuOnly: o.NumGPU == 0,
		mainGPU: max(int(o.MainGPU), 0),
		threads: min(max(int(o.NumThread), 0), maxThreads),
	}, nil
}

func (c runnerConfig) arguments() []string {
	args := []string{
		"--model", c.weights.path,
		"-c", strconv.Itoa(c.contextLength * c.parallel),
		"-np", strconv.Itoa(c.parallel),
		"--no-webui",
		"--offline",
	}
	if c.maxQueue > runtimeQueue {
		args = append(args, "--max-queue", strconv.Itoa(min(c.maxQueue, math.MaxUint16)))
	}
	if c.batch < runtimeBatch {
		args = append(args, "-b", strconv.Itoa(c.batch))
	}
	if c.cpuOnly {
		args = append(args, "-ngl", "0")
	}
	if c.mainGPU > 0 {
		args = append(args, "--main-gpu", strconv.Itoa(c.mainGPU))
	}
	if c.threads > 0 {
		args = append(args, "-t", strconv.Itoa(c.threads))
	}
	return args
}
