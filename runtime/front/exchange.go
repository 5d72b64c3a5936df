package main

import (
	"context"
	"encoding/json"
	"maps"
	"strings"
	"time"
)

// An exchange is a request for text, whichever endpoint it came to.
type exchange struct {
	commonFields
	// loadOnly means there is no prompt. That loads the model, or with keep_alive 0 unloads it.
	loadOnly bool
	messages func(*model) []message
	tools    offeredTools
	suffix   string

	// template replaces the model's. With raw there is none, and the last message is the prompt.
	template string
	raw      bool

	// earlier has the tokens of the text before the prompt.
	earlier []int
	// returnsContext adds the tokens of prompt and answer, for the client to send as earlier.
	returnsContext bool

	// passedOn are fields that only the runtime reads.
	passedOn object
}

// An outcome is a finished exchange.
type outcome struct {
	timings
	said   message
	reason string
	// prompt is set only if the request asked for it in place of an answer.
	prompt        *string
	context       []int
	loadDuration  time.Duration
	totalDuration time.Duration
}

// A plan is an exchange that has been checked against its model.
type plan struct {
	exchange
	model        *model
	options      options
	chatTemplate chatTemplate
	schema       json.RawMessage
}

// run passes each part of the answer to emit, which must not block.
func (f *front) run(ctx context.Context, e exchange, emit func(message)) (outcome, error) {
	started := time.Now()
	m, err := findModel(f.settings.models, e.Model)
	if err != nil {
		return outcome{}, err
	}
	if e.loadOnly && e.KeepAlive != nil && *e.KeepAlive == 0 {
		f.scheduler.unload(m)
		return outcome{reason: "unload"}, nil
	}

	// A request that will be refused must not push out a loaded model, so this comes first.
	p, err := newPlan(e, m, f.settings)
	if err != nil {
		return outcome{}, err
	}
	config, err := p.options.runnerConfig(m, f.settings)
	if err != nil {
		return outcome{}, err
	}
	run, release, err := f.scheduler.acquire(ctx, m, config, e.KeepAlive)
	if err != nil {
		return outcome{}, err
	}
	defer release()
	if e.loadOnly {
		return outcome{reason: "load"}, nil
	}

	loadDuration := time.Since(started)
	result, err := p.carryOut(ctx, run, emit)
	result.loadDuration = loadDuration
	result.totalDuration = time.Since(started)
	return result, err
}

func newPlan(e exchange, m *model, s settings) (p plan, err error) {
	p = plan{exchange: e, model: m}
	if e.Logprobs {
		return p, unsupported("logprobs")
	}
	if p.schema, err = schemaOf(e.Format); err != nil {
		return p, err
	}
	if p.options, err = resolveOptions(s.contextLength, m, e.Options); err != nil {
		return p, err
	}
	if e.template != "" {
		p.chatTemplate, err = parseTemplate(e.template)
	} else {
		p.chatTemplate, err = m.chatTemplate()
	}
	if err != nil {
		return p, err
	}

	can := p.chatTemplate.capabilities()
	if can.thinking && !e.Think.isSet {
		p.Think = defaultThinking
	}
	return p, p.checkTemplate(can)
}

// schemaOf returns nil if the answer is free.
func schemaOf(format json.RawMessage) (json.RawMessage, error) {
	switch {
	case isAbsent(format) || string(format) == `""`:
		return nil, nil
	case string(format) == `"json"`:
		return json.RawMessage(`{"type": "object"}`), nil
	case format[0] == '{':
		return format, nil
	}
	return nil, badRequest(`"format" must be "json" or a JSON schema`)
}

// checkTemplate uses Ollama's words, which some clients look for.
func (p plan) checkTemplate(can capabilities) error {
	_, isJinja := p.chatTemplate.(jinjaTemplate)
	lacksRenderer := p.model.config.Renderer != "" && !isJinja && p.template == ""
	switch {
	case lacksRenderer && !p.raw:
		return badRequest("%q needs Ollama's renderer %q, which this server lacks; "+
			"use a file with a chat template", p.Model, p.model.config.Renderer)
	case p.Think.enabled && !can.thinking:
		return badRequest("%q does not support thinking", p.Model)
	case p.tools.areGiven() && !can.tools:
		return badRequest("%q does not support tools", p.Model)
	case p.suffix != "" && !can.insert:
		return badRequest("%q does not support insert", p.Model)
	}
	return nil
}

func (p plan) carryOut(ctx context.Context, run *runner, emit func(message)) (outcome, error) {
	rendered, err := p.render(ctx, run)
	if err != nil {
		return outcome{}, err
	}
	if p.RenderOnly {
		return outcome{prompt: &rendered.Text}, nil
	}

	var answer transcript
	last, err := run.complete(ctx, p.completionRequest(rendered), func(event completionEvent) {
		if part, hasNews := answer.add(event); hasNews {
			emit(part)
		}
	})
	if err != nil {
		return outcome{}, err
	}

	result := outcome{timings: last.Timings, said: answer.message(), reason: "stop"}
	if last.StopType == "limit" {
		result.reason = "length"
	}
	if p.returnsContext {
		result.context, err = run.tokenize(ctx, rendered.Text+answer.raw.String(), false)
	}
	return result, err
}

func (p plan) render(ctx context.Context, run *runner) (rendered prompt, err error) {
	c := conversation{
		messages: p.messages(p.model),
		tools:    p.tools,
		think:    p.Think,
		suffix:   p.suffix,
	}
	switch {
	case p.raw:
		rendered.Text = c.messages[len(c.messages)-1].Content
		if t, isGo := p.chatTemplate.(*goTemplate); isGo {
			rendered.Tags = t.tags.inUse(p.Think)
		}
	case isOn(p.Truncate):
		rendered, err = renderToFit(ctx, p.chatTemplate, run, c)
	default:
		rendered, err = p.chatTemplate.render(ctx, run, c)
	}
	if err != nil || len(p.earlier) == 0 {
		return rendered, err
	}

	earlier, err := p.earlierText(ctx, run, rendered.Text)
	rendered.Text = earlier + rendered.Text
	return rendered, err
}

// earlierText is the text of the request's "context". If that outgrows the room beside the prompt,
// only its end is kept. That fills half the room, so that the next requests find it in the cache.
func (p plan) earlierText(ctx context.Context, run *runner, prompt string) (string, error) {
	promptTokens, err := run.tokenize(ctx, prompt, true)
	if err != nil {
		return "", err
	}
	tokens := p.earlier
	room := max(run.config.contextLength-len(promptTokens), 0)
	// The text may make a few tokens more than it came from.
	isTooLong := len(tokens) > room*15/16
	if isTooLong && isOn(p.Truncate) {
		warnOfDropping(run)
		tokens = tokens[len(tokens)-room/2:]
	}

	var earlier struct{ Content string }
	err = run.call(ctx, "/detokenize", object{"tokens": tokens}, &earlier)
	return earlier.Content, err
}

func (p plan) completionRequest(rendered prompt) object {
	fields := p.options.completionFields()
	fields["prompt"] = rendered.Text
	fields["tags"] = rendered.Tags
	fields["context_shift"] = isOn(p.Shift)
	if p.schema != nil {
		fields["json_schema"] = p.schema
	}
	if p.tools.areGiven() {
		fields["tools"] = p.tools.raw
	}
	maps.Copy(fields, p.passedOn)
	return fields
}

// A transcript gathers the parts of an answer.
type transcript struct {
	raw, content, thinking strings.Builder
	calls                  []toolCall
}

// add returns what the event has for the client, and whether that is anything.
func (t *transcript) add(event completionEvent) (message, bool) {
	part := message{Content: event.Content}
	if parts := event.Parts; parts != nil {
		part = message{Content: parts.Content, Thinking: parts.Thinking}
		for _, call := range parts.ToolCalls {
			part.ToolCalls = append(part.ToolCalls, call.toOllama())
		}
	}

	t.raw.WriteString(event.Content)
	t.content.WriteString(part.Content)
	t.thinking.WriteString(part.Thinking)
	t.calls = append(t.calls, part.ToolCalls...)
	return part, part.Content != "" || part.Thinking != "" || len(part.ToolCalls) > 0
}

func (t *transcript) message() message {
	return message{Content: t.content.String(), Thinking: t.thinking.String(), ToolCalls: t.calls}
}
