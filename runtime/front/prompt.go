package main

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"regexp"
	"slices"
	"strings"
	"text/template"
	"time"
)

type message struct {
	Role    string `json:"role"`
	Content string `json:"content"`
}

func (m *message) UnmarshalJSON(data []byte) error {
	type plain message
	if err := decodeHonoured(data, (*plain)(m)); err != nil {
		return err
	}
	if m.Role = strings.ToLower(m.Role); !slices.Contains([]string{"system", "user", "assistant"}, m.Role) {
		return badRequest("role %q is not supported; use system, user or assistant", m.Role)
	}
	return nil
}

// conversation puts the model's system prompt and example messages before the client's.
func (m *model) conversation(messages []message) []message {
	var opening []message
	if len(messages) > 0 && messages[0].Role == "system" {
		opening, messages = messages[:1], messages[1:]
	} else if m.system != "" {
		opening = []message{{"system", m.system}}
	}
	return slices.Concat(opening, m.messages, messages)
}

// templateValues is all that Ollama's templates may read. Tools, images and thinking are always empty.
type templateValues struct {
	System, Prompt, Response, Suffix, ThinkLevel string
	Messages                                     []templateMessage
	Tools                                        []any
	Think, IsThinkSet                            bool
}

type templateMessage struct {
	message
	Thinking, ToolName, ToolCallID string
	Images, ToolCalls              []any
}

var templateFunctions = template.FuncMap{
	"json": func(value any) (string, error) {
		encoded, err := json.Marshal(value)
		return string(encoded), err
	},
	"currentDate":      func(...string) string { return time.Now().Format(time.DateOnly) },
	"yesterdayDate":    func(...string) string { return time.Now().AddDate(0, 0, -1).Format(time.DateOnly) },
	"toTypeScriptType": func(any) string { return "any" },
}

var (
	readsMessages = regexp.MustCompile(`{{[^}]*\.Messages\b`)
	readsResponse = regexp.MustCompile(`{{[^}]*\.Response\b`)
)

// renderPrompt runs one of Ollama's Go templates. Newer ones range over .Messages; older ones describe one turn.
func renderPrompt(source string, messages []message) (string, error) {
	takesMessages := readsMessages.MatchString(source)
	if !takesMessages && !readsResponse.MatchString(source) {
		source += "{{ .Response }}"
	}
	parsed, err := template.New("prompt").Funcs(templateFunctions).Parse(source)
	if err != nil {
		return "", badRequest("%v", err)
	}
	messages = mergeRuns(messages)
	// The last turn is cut where its response would start, which a marker that no text can guess reveals.
	marker := rand.Text()
	passes := []templateValues{wholeConversation(messages)}
	if !takesMessages {
		passes = turns(messages)
		passes[len(passes)-1].Response += marker
	}
	var prompt boundedText
	for _, values := range passes {
		if err := parsed.Execute(&prompt, values); err != nil {
			return "", badRequest("%v", err)
		}
	}
	text, _, _ := strings.Cut(prompt.text.String(), marker)
	return text, nil
}

// mergeRuns joins neighbouring messages of one role, as Ollama does.
func mergeRuns(messages []message) (merged []message) {
	for len(messages) > 0 {
		role := messages[0].Role
		var contents []string
		for ; len(messages) > 0 && messages[0].Role == role; messages = messages[1:] {
			contents = append(contents, messages[0].Content)
		}
		merged = append(merged, message{role, strings.Join(contents, "\n\n")})
	}
	return merged
}

func wholeConversation(messages []message) (values templateValues) {
	var system []string
	for _, m := range messages {
		values.Messages = append(values.Messages, templateMessage{message: m})
		if m.Role == "system" {
			system = append(system, m.Content)
		}
	}
	values.System = strings.Join(system, "\n\n")
	return values
}

func turns(messages []message) (turns []templateValues) {
	var turn templateValues
	for _, m := range messages {
		if m.Role == "system" && cmp.Or(turn.Prompt, turn.Response) != "" || m.Role == "user" && turn.Response != "" {
			turns, turn = append(turns, turn), templateValues{}
		}
		switch m.Role {
		case "system":
			turn.System = m.Content
		case "user":
			turn.Prompt = m.Content
		case "assistant":
			turn.Response = m.Content
		}
	}
	return append(turns, turn)
}

// boundedText stops a template whose output the runtime would refuse anyway.
type boundedText struct{ text strings.Builder }

func (b *boundedText) Write(p []byte) (int, error) {
	if b.text.Len()+len(p) > maxBodyBytes {
		return 0, badRequest("the prompt is larger than %d MiB", maxBodyBytes>>20)
	}
	return b.text.Write(p)
}
